/*
 * key.h
 *	  From a lock's name to its advisory key, and on to the server's tag.
 */
#ifndef DBCOORD_KEY_H
#define DBCOORD_KEY_H

#include "base/name.h"

#define MAX_PERMITS 1024
#define PERMIT_BITS ((uint32) (2 * MAX_PERMITS - 1))

static inline bool
tag_equal(const LOCKTAG *a, const LOCKTAG *b)
{
	return memcmp(a, b, sizeof(LOCKTAG)) == 0;
}

/* Is it the tag of pg_advisory_lock(integer, integer)? */
static inline bool
tag_is_pair(const LOCKTAG *tag)
{
	return tag->locktag_field4 == 2;
}

/*
 * A permit is the lock of a pair: the two halves of its name's key, with its
 * number in place of the last 11 bits.  This can never change either.  "tag" is
 * that of the name or of any of its permits.  Number 0 is never locked, and
 * stands for the semaphore.
 */
static inline LOCKTAG
permit_tag(LOCKTAG tag, int number)
{
	tag.locktag_field3 = (tag.locktag_field3 & ~PERMIT_BITS) | number;
	tag.locktag_field4 = 2;
	return tag;
}

static inline int
permit_number(const LOCKTAG *tag)
{
	return (int) (tag->locktag_field3 & PERMIT_BITS);
}

extern int64 name_key(const LockName *name);
extern LOCKTAG tag_from_key(int64 key);
extern LOCKTAG tag_from_pair(int32 key_class, int32 key);
extern int64 tag_key(const LOCKTAG *tag);

#endif /* DBCOORD_KEY_H */
