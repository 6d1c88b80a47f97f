/*
 * store.c
 *	  The rows of coord_lease_store.
 *
 * Reads see the latest committed rows and our own, at any isolation level.
 *
 * Nothing here waits.  A function that would have to fails instead, and sets
 * *obstacle to the lock to wait for; or leaves it alone, if what the caller
 * has read is merely out of date.
 *
 * A row's tid stays good after its scan has ended, because the snapshot of the
 * calling statement is older than the scan's and keeps it from being pruned.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"

#include "lease/store.h"
#include "server/token.h"
#include "server/latest.h"
#include "server/rowlock.h"
#include "server/write.h"
#include "state/events.h"

enum
{
	COLUMN_TOKEN,
	COLUMN_SCOPE,
	COLUMN_ID,
	COLUMN_OWNER,
	COLUMN_ROLNAME,
	COLUMN_ACQUIRED_AT,
	COLUMN_EXPIRES_AT,
	NCOLUMNS
};

static const TableShape shape = {LEASE_STORE, NCOLUMNS,
								 (const Oid[]){INT8OID, TEXTOID, TEXTOID,
											   TEXTOID, TEXTOID, TIMESTAMPTZOID,
											   TIMESTAMPTZOID}};

/* Close it with the same mode.  "obstacle" may be NULL. */
Relation
lease_store_open(Oid schema, LOCKMODE mode, LockRef *obstacle)
{
	return own_table_try_open(own_relation(schema, shape.name), mode, &shape,
							  obstacle);
}

Lease *
lease_from_row(Relation store, HeapTuple tuple)
{
	Lease *lease = palloc(sizeof(Lease));
	Datum values[NCOLUMNS];

	for (int i = 0; i < NCOLUMNS; i++)
	{
		bool isnull;

		values[i] =
			heap_getattr(tuple, i + 1, RelationGetDescr(store), &isnull);
		if (isnull)
			ereport(ERROR, errcode(ERRCODE_NOT_NULL_VIOLATION),
					errmsg("a row of \"%s\" has a null value", shape.name));
	}

	lease->tid = tuple->t_self;
	lease->token = DatumGetInt64(values[COLUMN_TOKEN]);
	lease->scope = DatumGetTextPCopy(values[COLUMN_SCOPE]);
	lease->id = DatumGetTextPCopy(values[COLUMN_ID]);
	lease->owner = DatumGetTextPCopy(values[COLUMN_OWNER]);
	lease->rolname = DatumGetTextPCopy(values[COLUMN_ROLNAME]);
	lease->acquired_at = DatumGetTimestampTz(values[COLUMN_ACQUIRED_AT]);
	lease->expires_at = DatumGetTimestampTz(values[COLUMN_EXPIRES_AT]);
	return lease;
}

/* The scope that a lease was asked for in, also if it is a permit.  Cuts "scope" short. */
char *
lease_users_scope(char *scope)
{
	if (strncmp(scope, PERMIT_PREFIX, strlen(PERMIT_PREFIX)) == 0)
		scope += strlen(PERMIT_PREFIX);
	scope[strcspn(scope, ":")] = '\0';
	return scope;
}

/* With "until_live", the first live one is the last. */
static List *
fetch(Relation store, const char *index, int nkeys, ScanKey keys,
	  bool until_live)
{
	List *leases = NIL;
	LatestScan scan;
	HeapTuple tuple;

	latest_begin(&scan, store, index, nkeys, keys);
	while ((tuple = latest_next(&scan)) != NULL)
	{
		leases = lappend(leases, lease_from_row(store, tuple));
		if (until_live && lease_is_live(llast(leases)))
			break;
	}
	latest_end(&scan);
	return leases;
}

/* Expired or not. */
Lease *
lease_by_token(Relation store, int64 token)
{
	ScanKeyData key;
	LatestScan scan;
	HeapTuple tuple;
	Lease *lease;

	ScanKeyInit(&key, COLUMN_TOKEN + 1, BTEqualStrategyNumber, F_INT8EQ,
				Int64GetDatum(token));
	latest_begin(&scan, store, "coord_lease_store_pkey", 1, &key);
	tuple = latest_next(&scan);
	lease = tuple != NULL ? lease_from_row(store, tuple) : NULL;
	latest_end(&scan);
	return lease;
}

static List *
fetch_named(Relation store, text *scope, text *id, bool until_live)
{
	ScanKeyData keys[2];

	ScanKeyInit(&keys[0], COLUMN_ID + 1, BTEqualStrategyNumber, F_TEXTEQ,
				PointerGetDatum(id));
	ScanKeyInit(&keys[1], COLUMN_SCOPE + 1, BTEqualStrategyNumber, F_TEXTEQ,
				PointerGetDatum(scope));
	return fetch(store, "coord_lease_store_name", 2, keys, until_live);
}

/* A name's live lease, or NULL. */
Lease *
lease_live_named(Relation store, text *scope, text *id)
{
	return lease_first_live(fetch_named(store, scope, id, true));
}

/* A name's rows, expired ones too. */
List *
lease_all_named(Relation store, text *scope, text *id)
{
	return fetch_named(store, scope, id, false);
}

/* The same for all scopes with a prefix, which ends in a colon. */
List *
lease_all_permits(Relation store, const char *prefix, text *id)
{
	text *end = cstring_to_text(prefix);
	ScanKeyData keys[3];

	VARDATA(end)[strlen(prefix) - 1] = ':' + 1;
	ScanKeyInit(&keys[0], COLUMN_ID + 1, BTEqualStrategyNumber, F_TEXTEQ,
				PointerGetDatum(id));
	ScanKeyInit(&keys[1], COLUMN_SCOPE + 1, BTGreaterStrategyNumber, F_TEXT_GT,
				CStringGetTextDatum(prefix));
	ScanKeyInit(&keys[2], COLUMN_SCOPE + 1, BTLessStrategyNumber, F_TEXT_LT,
				PointerGetDatum(end));
	return fetch(store, "coord_lease_store_name", 3, keys, false);
}

Lease *
lease_first_live(List *leases)
{
	ListCell *cell;

	foreach(cell, leases)
	{
		if (lease_is_live(lfirst(cell)))
			return lfirst(cell);
	}
	return NULL;
}

/* Call a function for each live lease.  Its scope is valid only in that call. */
void
lease_visit_live(Relation store, LeaseVisitor visit, void *arg)
{
	TupleDesc columns = RelationGetDescr(store);
	ScanKeyData key;
	LatestScan scan;
	HeapTuple row;

	ScanKeyInit(&key, COLUMN_EXPIRES_AT + 1, BTGreaterStrategyNumber,
				F_TIMESTAMPTZ_GT, TimestampTzGetDatum(GetCurrentTimestamp()));
	latest_begin(&scan, store, NULL, 1, &key);
	while ((row = latest_next(&scan)) != NULL)
	{
		bool nulls[2];
		Datum scope = heap_getattr(row, COLUMN_SCOPE + 1, columns, &nulls[0]);
		Datum since =
			heap_getattr(row, COLUMN_ACQUIRED_AT + 1, columns, &nulls[1]);

		if (!nulls[0] && !nulls[1])
			visit(DatumGetTextPP(scope), DatumGetTimestampTz(since), arg);
	}
	latest_end(&scan);
}

/* Make sure that changing or deleting a live lease will not wait. */
bool
lease_lock_row(Relation store, Lease *lease, LockRef *obstacle)
{
	TM_Result result = row_lock(store, &lease->tid, false);

	/* If it has just expired, a sweep may have it: do not wait for that. */
	if (result == TM_WouldBlock && lease_is_live(lease))
	{
		RowUsers users = row_users(store, &lease->tid);

		if (users.others)
			*obstacle = users.end_of_other;
	}
	return result == TM_Ok;
}

/* Of a lease whose row is locked. */
void
lease_set_expiry(Relation store, Lease *lease, TimestampTz expires_at)
{
	Datum values[NCOLUMNS] = {[COLUMN_EXPIRES_AT] =
								  TimestampTzGetDatum(expires_at)};

	row_update(store, &lease->tid, COLUMN_BIT(COLUMN_EXPIRES_AT), values, NULL);
}

/* Likewise. */
void
lease_delete(Relation store, Lease *lease)
{
	row_delete(store, &lease->tid);
}

static void
insert(Relation store, const Lease *lease)
{
	Datum values[NCOLUMNS] = {
		[COLUMN_TOKEN] = Int64GetDatum(lease->token),
		[COLUMN_SCOPE] = PointerGetDatum(lease->scope),
		[COLUMN_ID] = PointerGetDatum(lease->id),
		[COLUMN_OWNER] = PointerGetDatum(lease->owner),
		[COLUMN_ROLNAME] = PointerGetDatum(lease->rolname),
		[COLUMN_ACQUIRED_AT] = TimestampTzGetDatum(lease->acquired_at),
		[COLUMN_EXPIRES_AT] = TimestampTzGetDatum(lease->expires_at),
	};

	row_insert(store, &shape, values, NULL);
}

static char *
describe_owner(const Lease *lease)
{
	return psprintf("token " INT64_FORMAT " of owner %s", lease->token,
					id_quoted(utf8_from_text(lease->owner)));
}

/* An expiry is noticed only when its row is deleted.  "successor" may be NULL. */
static void
note_expiry(const Lease *expired, const Lease *successor)
{
	char *id = psprintf("%s:%s", text_to_cstring(expired->scope),
						text_to_cstring(expired->id));
	LockName name = {utf8_from_cstring(SCOPE_LEASE),
					 utf8_from_server_cstring(id)};
	Duration held = duration_between(expired->acquired_at, expired->expires_at);

	if (successor == NULL)
		events_note(EVENT_LEASE_EXPIRED, &name, held, describe_owner(expired));
	else
		events_note(EVENT_LEASE_TAKEOVER, &name, held,
					psprintf("from %s to %s", describe_owner(expired),
							 describe_owner(successor)));
}

/* Delete an expired row, unless another transaction is doing just that. */
static bool
bury(Relation store, Lease *expired, LockRef *obstacle)
{
	TM_Result result = row_delete_if_unused(store, &expired->tid);
	RowUsers users;

	if (result == TM_Invisible)
		row_refuse_skipped(store);
	if (result != TM_BeingModified)
		return result == TM_Ok || result == TM_Deleted;

	users = row_users(store, &expired->tid);
	if (!users.others)
		return users.self;
	if (!users.deleting)
		*obstacle = users.end_of_other;
	return users.deleting;
}

/*
 * Delete the expired rows of one page.  Each new lease does that for the next
 * page, so none pile up.  An index on the expiry would find them sooner, but
 * then no renewal could be a HOT update.
 */
static void
sweep(Relation store, int64 token)
{
	ScanKeyData key;
	LatestScan scan;
	HeapTuple tuple;

	ScanKeyInit(&key, COLUMN_EXPIRES_AT + 1, BTLessEqualStrategyNumber,
				F_TIMESTAMPTZ_LE, TimestampTzGetDatum(GetCurrentTimestamp()));
	latest_begin_page(&scan, store, (uint64) token, 1, &key);
	while ((tuple = latest_next(&scan)) != NULL)
	{
		Lease *expired = lease_from_row(store, tuple);

		if (row_delete_if_unused(store, &expired->tid) == TM_Ok)
			note_expiry(expired, NULL);
	}
	latest_end(&scan);
}

/*
 * Give a lease its token and times, and store it.  The expired rows of its name
 * go first, or an UPDATE in progress could bring one back to life beside it.
 */
bool
lease_create(Relation store, Lease *lease, Duration ttl, List *predecessors,
			 LockRef *obstacle)
{
	Oid sequence =
		own_relation(RelationGetNamespace(store), "coord_lease_tokens");
	ListCell *cell;

	if (!own_relation_try_lock(sequence, RowExclusiveLock, obstacle))
		return false;
	foreach(cell, predecessors)
	{
		if (!bury(store, lfirst(cell), obstacle))
		{
			UnlockRelationOid(sequence, RowExclusiveLock);
			return false;
		}
	}
	lease->token = token_draw(sequence);
	sweep(store, lease->token);

	/* The time starts last, so that it is the owner's in full. */
	lease->acquired_at = GetCurrentTimestamp();
	lease->expires_at = lease->acquired_at + ttl;
	insert(store, lease);
	foreach(cell, predecessors)
		note_expiry(lfirst(cell), lease);
	return true;
}
