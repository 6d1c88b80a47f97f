/*
 * name.h
 *	  Lock names, their keys, and how they are stored and shown.
 */
#ifndef DBCOORD_NAME_H
#define DBCOORD_NAME_H

#include "storage/lock.h"

#define MAX_SCOPE_BYTES 63
#define MAX_ID_BYTES 1024
#define LABEL_ID_BYTES 128

/* The scopes of dbcoord's own locks and statistics. */
#define RESERVED_PREFIX "dbcoord."
#define SCOPE_GUARD RESERVED_PREFIX "migrate"
#define SCOPE_ONCE RESERVED_PREFIX "once"
#define SCOPE_LEASE RESERVED_PREFIX "lease"
#define SCOPE_LEASE_WRITE RESERVED_PREFIX "lease_write"
#define SCOPE_FENCE RESERVED_PREFIX "lease_fence"
#define SCOPE_DDL RESERVED_PREFIX "ddl"
#define SCOPE_LEGACY RESERVED_PREFIX "legacy"
#define SCOPE_OVERFLOW RESERVED_PREFIX "overflow"

/* These four table lock modes conflict exactly as the textbook modes do. */
#define MODE_INTENT_SHARED RowShareLock
#define MODE_INTENT_EXCLUSIVE RowExclusiveLock
#define MODE_SHARED ShareLock
#define MODE_EXCLUSIVE ExclusiveLock

/* Text in UTF-8, whatever the database's encoding.  Not terminated. */
typedef struct Utf8
{
	const char *data;
	int len;
} Utf8;

typedef struct LockName
{
	Utf8 scope;
	Utf8 id;
} LockName;

/* A name as it is kept in shared memory: terminated, with the id cut short. */
typedef struct Label
{
	char scope[MAX_SCOPE_BYTES + 1];
	char id[LABEL_ID_BYTES + 1];
} Label;

static inline Utf8
utf8_from_cstring(const char *string)
{
	return (Utf8){string, (int) strlen(string)};
}

static inline bool
utf8_equal(Utf8 a, Utf8 b)
{
	return a.len == b.len && memcmp(a.data, b.data, a.len) == 0;
}

static inline bool
scope_is_reserved(Utf8 scope)
{
	return scope.len >= (int) strlen(RESERVED_PREFIX) &&
		   memcmp(scope.data, RESERVED_PREFIX, strlen(RESERVED_PREFIX)) == 0;
}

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

extern Utf8 utf8_from_server(const char *data, int len);
extern Utf8 utf8_from_text(const text *value);
extern char *utf8_to_server(const char *string);

extern int64 name_key(const LockName *name);
extern int64 name_key_cached(const LockName *name);
extern LOCKTAG tag_from_key(int64 key);
extern LOCKTAG tag_from_pair(int32 key_class, int32 key);
extern int64 tag_key(const LOCKTAG *tag);

extern void label_set(Label *label, const LockName *name);
extern char *label_quoted(const Label *label);
extern char *id_quoted(Utf8 id);
extern char *name_quoted(const LockName *name);
extern const char *mode_text(LOCKMODE mode);

#endif /* DBCOORD_NAME_H */
