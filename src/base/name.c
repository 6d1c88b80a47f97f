/*
 * name.c
 *	  Lock names, their keys, and how they are stored and shown.
 *
 * Names are UTF-8 inside dbcoord.  Keys then do not depend on the database's
 * encoding, and one database can show the names of another.  A SQL_ASCII
 * database has no encoding to convert from, so its bytes pass as they are,
 * and a stored name may be invalid UTF-8.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "common/hashfn.h"
#include "fmgr.h"
#include "lib/stringinfo.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"

#include "base/compat.h"
#include "base/name.h"
#include "base/sha256.h"

/* The id of a lease's lock is the lease's whole name. */
#define MAX_NAME_BYTES (2 * (MAX_SCOPE_BYTES + 1) + MAX_ID_BYTES)

#define IS_CONTINUATION_BYTE(c) (((c) &0xC0) == 0x80)

#define CACHED_KEYS 256

/* No scope is empty, so a zeroed entry matches no name. */
typedef struct CachedKey
{
	int64 key;
	uint8 scope_len;
	uint8 id_len;
	char name[54]; /* the scope, then the id; to fill a cache line */
} CachedKey;

Utf8
utf8_from_server(const char *data, int len)
{
	int encoding = GetDatabaseEncoding();
	const char *converted;

	if (encoding == PG_UTF8 || encoding == PG_SQL_ASCII)
		return (Utf8){data, len};

	converted = pg_server_to_any(data, len, PG_UTF8);
	return converted == data ? (Utf8){data, len} : utf8_from_cstring(converted);
}

Utf8
utf8_from_text(const text *value)
{
	return utf8_from_server(VARDATA_ANY(value), (int) VARSIZE_ANY_EXHDR(value));
}

/* Convert to the database's encoding, or return NULL. */
static char *
try_conversion(const char *string, int len)
{
	int encoding = GetDatabaseEncoding();
	int size = (len + 1) * MAX_CONVERSION_GROWTH + 1;
	Oid proc;
	char *result;

	if (encoding == PG_SQL_ASCII)
		return pstrdup(string);
	if (!pg_verify_mbstr(PG_UTF8, string, len, true))
		return NULL;
	if (encoding == PG_UTF8)
		return pstrdup(string);

	/* Holds are also logged while a transaction or the process ends. */
	if (!IsTransactionState() || in_error_recursion_trouble())
		return NULL;
	proc = FindDefaultConversionProc(PG_UTF8, encoding);
	if (!OidIsValid(proc))
		return NULL;

	result = palloc(size);
	if (pg_do_encoding_conversion_buf(proc, PG_UTF8, encoding,
									  (unsigned char *) string, len,
									  (unsigned char *) result, size,
									  true) != len)
		return NULL;
	return result;
}

/* What this database cannot represent is shown as \xNN, never refused. */
char *
utf8_to_server(const char *string)
{
	char *converted = try_conversion(string, (int) strlen(string));
	StringInfoData escaped;

	if (converted != NULL)
		return converted;

	initStringInfo(&escaped);
	for (const char *c = string; *c != '\0'; c++)
	{
		if (IS_HIGHBIT_SET(*c))
			appendStringInfo(&escaped, "\\x%02x", (unsigned char) *c);
		else
			appendStringInfoChar(&escaped, *c);
	}
	return escaped.data;
}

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

/* The same for a name that is likely to come again, as a parent's is. */
int64
name_key_cached(const LockName *name)
{
	static CachedKey cache[CACHED_KEYS];
	Utf8 scope = name->scope;
	Utf8 id = name->id;
	CachedKey *entry;

	if (scope.len + id.len > (int) sizeof(entry->name))
		return name_key(name);

	entry = &cache[(hash_bytes((const unsigned char *) id.data, id.len) +
					scope.len) %
				   CACHED_KEYS];
	if (!utf8_equal(scope, (Utf8){entry->name, entry->scope_len}) ||
		!utf8_equal(id, (Utf8){entry->name + scope.len, entry->id_len}))
	{
		entry->key = name_key(name);
		entry->scope_len = scope.len;
		entry->id_len = id.len;
		memcpy(entry->name, scope.data, scope.len);
		memcpy(entry->name + scope.len, id.data, id.len);
	}
	return entry->key;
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

void
label_set(Label *label, const LockName *name)
{
	int len = Min(name->id.len, LABEL_ID_BYTES);

	while (len < name->id.len && len > 0 &&
		   IS_CONTINUATION_BYTE(name->id.data[len]))
		len--;

	memcpy(label->scope, name->scope.data, name->scope.len);
	label->scope[name->scope.len] = '\0';
	memcpy(label->id, name->id.data, len);
	label->id[len] = '\0';
}

/* For messages: escaped, so that a name cannot forge a line of the log. */
static char *
quote(const char *name)
{
	StringInfoData quoted;

	initStringInfo(&quoted);
	appendStringInfoChar(&quoted, '"');
	for (const char *c = name; *c != '\0'; c++)
	{
		if (*c == '"' || *c == '\\')
			appendStringInfo(&quoted, "\\%c", *c);
		else if ((unsigned char) *c < ' ' || *c == '\x7f')
			appendStringInfo(&quoted, "\\x%02x", *c);
		else
			appendStringInfoChar(&quoted, *c);
	}
	appendStringInfoChar(&quoted, '"');
	return utf8_to_server(quoted.data);
}

char *
label_quoted(const Label *label)
{
	return quote(psprintf("%s:%s", label->scope, label->id));
}

char *
id_quoted(Utf8 id)
{
	Label label;

	label_set(&label, &(LockName){{"", 0}, id});
	return quote(label.id);
}

char *
name_quoted(const LockName *name)
{
	Label label;

	label_set(&label, name);
	return label_quoted(&label);
}

const char *
mode_text(LOCKMODE mode)
{
	switch (mode)
	{
		case MODE_INTENT_SHARED:
			return "intent shared";
		case MODE_INTENT_EXCLUSIVE:
			return "intent exclusive";
		case MODE_SHARED:
			return "shared";
		case MODE_EXCLUSIVE:
			return "exclusive";
		default:
			return GetLockmodeName(USER_LOCKMETHOD, mode);
	}
}
