/*
 * policy.c
 *	  This backend's copy of coord_policy.
 *
 * A trigger on the table sends a relcache invalidation, which reaches others
 * at commit and this backend at once.  TRUNCATE and DROP send their own.
 *
 * That trigger also admits no writer but the database's owner, so the policy
 * has that role's authority.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/inval.h"
#include "utils/memutils.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "server/latest.h"
#include "server/owntable.h"
#include "state/config.h"
#include "state/policy.h"

enum
{
	COLUMN_SCOPE,
	COLUMN_TIMEOUT,
	COLUMN_MAX_WAITERS,
	COLUMN_MAX_HOLD,
	COLUMN_LOG_HOLD,
	NCOLUMNS
};

static const TableShape shape = {"coord_policy", NCOLUMNS,
								 (const Oid[]){TEXTOID, FLOAT8OID, INT4OID,
											   FLOAT8OID, FLOAT8OID}};

typedef struct Entry
{
	int scope_len;
	char scope[MAX_SCOPE_BYTES];
	Policy policy;
} Entry;

const Policy no_policy = {false, 0, -1, FOREVER, FOREVER};

static Entry *entries; /* sorted by compare_entries */
static int nentries;
static Oid table_oid;
static bool valid;

static int
compare_scope(const void *key, const void *element)
{
	const Entry *entry = element;

	return utf8_compare(*(const Utf8 *) key,
						(Utf8){entry->scope, entry->scope_len});
}

static int
compare_entries(const void *a, const void *b)
{
	const Entry *entry = a;

	return compare_scope(&(Utf8){entry->scope, entry->scope_len}, b);
}

/* Only a superuser may end a superuser's connection. */
static bool
owner_may_end_us(void)
{
	HeapTuple row;
	Oid owner;

	if (!superuser_arg(GetAuthenticatedUserId()))
		return true;
	row = SearchSysCache1(DATABASEOID, ObjectIdGetDatum(MyDatabaseId));
	if (!HeapTupleIsValid(row))
		elog(ERROR, "cache lookup failed for database %u", MyDatabaseId);
	owner = ((Form_pg_database) GETSTRUCT(row))->datdba;
	ReleaseSysCache(row);
	return superuser_arg(owner);
}

/* Returns false for a row that no lock could match. */
static bool
read_entry(HeapTuple tuple, TupleDesc desc, Entry *entry)
{
	Datum values[NCOLUMNS];
	bool nulls[NCOLUMNS];
	Policy *policy = &entry->policy;
	Utf8 scope;

	for (int i = 0; i < NCOLUMNS; i++)
		values[i] = heap_getattr(tuple, i + 1, desc, &nulls[i]);
	if (nulls[COLUMN_SCOPE])
		return false;
	scope = utf8_from_text(DatumGetTextPP(values[COLUMN_SCOPE]));
	if (scope.len > MAX_SCOPE_BYTES || scope_is_reserved(scope))
		return false;

	entry->scope_len = scope.len;
	memcpy(entry->scope, scope.data, scope.len);
	*policy = no_policy;
	policy->has_timeout = !nulls[COLUMN_TIMEOUT];
	if (!nulls[COLUMN_TIMEOUT])
		policy->timeout =
			duration_from_ms(DatumGetFloat8(values[COLUMN_TIMEOUT]));
	if (!nulls[COLUMN_MAX_WAITERS])
		policy->max_waiters = DatumGetInt32(values[COLUMN_MAX_WAITERS]);
	if (!nulls[COLUMN_MAX_HOLD] && owner_may_end_us())
		policy->max_hold =
			duration_from_ms(DatumGetFloat8(values[COLUMN_MAX_HOLD]));
	if (!nulls[COLUMN_LOG_HOLD])
		policy->log_hold =
			duration_from_ms(DatumGetFloat8(values[COLUMN_LOG_HOLD]));
	return true;
}

/* The old copy stays if this fails. */
static void
load(Relation table)
{
	int capacity = 16;
	int count = 0;
	Entry *loaded = palloc(capacity * sizeof(Entry));
	Entry *kept;
	LatestScan scan;
	HeapTuple tuple;

	latest_begin(&scan, table, NULL, 0, NULL);
	while ((tuple = latest_next(&scan)) != NULL)
	{
		if (count == capacity)
		{
			capacity *= 2;
			loaded = repalloc(loaded, capacity * sizeof(Entry));
		}
		if (read_entry(tuple, RelationGetDescr(table), &loaded[count]))
			count++;
	}
	latest_end(&scan);
	qsort(loaded, count, sizeof(Entry), compare_entries);

	kept = MemoryContextAlloc(TopMemoryContext, count * sizeof(Entry));
	memcpy(kept, loaded, count * sizeof(Entry));
	if (entries != NULL)
		pfree(entries);
	entries = kept;
	nentries = count;
}

/* While the table is locked against readers, the old copy has to do. */
static pg_noinline void
reload(FunctionCallInfo fcinfo)
{
	table_oid = own_relation(own_schema(fcinfo), shape.name);
	if (!ConditionalLockRelationOid(table_oid, AccessShareLock))
		return;

	/* Set first, so that a change during the scan is not missed. */
	valid = true;
	PG_TRY();
	{
		Relation table = own_table_open(table_oid, NoLock, &shape);

		load(table);
		table_close(table, AccessShareLock);
	}
	PG_CATCH();
	{
		valid = false;
		PG_RE_THROW();
	}
	PG_END_TRY();
}

/* Catch up with all committed changes, even inside a long transaction. */
void
policy_refresh(FunctionCallInfo fcinfo)
{
	AcceptInvalidationMessages();
	if (unlikely(!valid))
		reload(fcinfo);
}

Policy
policy_for(Utf8 scope)
{
	const Entry *entry;

	if (nentries == 0)
		return no_policy;
	entry = bsearch(&scope, entries, nentries, sizeof(Entry), compare_scope);
	return entry != NULL ? entry->policy : no_policy;
}

/* The timeout of a call that gives none. */
Duration
policy_timeout(const Policy *policy)
{
	return policy->has_timeout ? policy->timeout
							   : duration_from_ms(config_default_timeout);
}

void
policy_invalidate(Datum arg, Oid relid)
{
	if (relid == table_oid || !OidIsValid(relid))
		valid = false;
}

PG_FUNCTION_INFO_V1(dbcoord_policy_changed);
Datum
dbcoord_policy_changed(PG_FUNCTION_ARGS)
{
	Relation table;

	if (!CALLED_AS_TRIGGER(fcinfo))
		ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
				errmsg("coord_policy_changed must be called as a trigger"));

	/* Privileges alone would admit pg_write_all_data. */
	table = ((TriggerData *) fcinfo->context)->tg_relation;
	if (!owns_database(MyDatabaseId, GetUserId()))
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("permission denied for table %s",
					   RelationGetRelationName(table)),
				errdetail("Only the database's owner may write it."));

	CacheInvalidateRelcache(table);
	return PointerGetDatum(NULL);
}
