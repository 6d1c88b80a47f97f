/*
 * key.c
 *	  From a lock's name to its advisory key, and on to the server's tag.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/key.h"
#include "base/sha256.h"

/* The id of a lease's lock is the lease's whole name. */
#define MAX_NAME_BYTES (2 * (MAX_SCOPE_BYTES + 1) + MAX_ID_BYTES)

/* Programs compute this formula too: it can never change. */
int64
name_key(const LockName *name)
{
	uint8 message[SHA256_PADDED(MAX_NAME_BYTES)];
	int length = name->scope.len + 1 + name->id.len;

	if (length > MAX_NAME_BYTES)
		elog(ERROR, "lock name of %d bytes was not checked", length);

	memcpy(message, name->scope.data, name->scope.len);
	message[name->scope.len] = ':';
	memcpy(message + name->scope.len + 1, name->id.data, name->id.len);
	return (int64) sha256_prefix(message, length);
}

/* The tag of pg_advisory_lock(bigint). */
LOCKTAG
tag_from_key(int64 key)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, (uint32) ((uint64) key >> 32),
						 (uint32) key, 1);
	return tag;
}

/* The tag of pg_advisory_lock(integer, integer). */
LOCKTAG
tag_from_pair(int32 key_class, int32 key)
{
	LOCKTAG tag;

	SET_LOCKTAG_ADVISORY(tag, MyDatabaseId, key_class, key, 2);
	return tag;
}

/* The key of an advisory tag; of a pair, the second integer. */
int64
tag_key(const LOCKTAG *tag)
{
	if (tag_is_pair(tag))
		return (int32) tag->locktag_field3;
	return (int64) ((uint64) tag->locktag_field2 << 32 | tag->locktag_field3);
}
