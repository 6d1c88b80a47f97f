/*
 * lease_store.c
 *	  The rows of coord_lease_store.
 *
 * Reads see the latest committed rows and our own, at any isolation level.
 * Nothing here waits for a row: one that is changed only after lease_lock_row
 * cannot be in anyone else's hands.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/pg_type.h"
#include "commands/sequence.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/fmgroids.h"
#include "utils/snapmgr.h"

#include "features/lease_store.h"
#include "server/catalog.h"
#include "server/wait.h"

/* Every new lease removes up to this many expired ones, so none pile up. */
#define SWEEP_ROWS 8

/* How many it looks at, as others may be removing the first ones. */
#define SWEEP_CANDIDATES 256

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

static const TableShape shape = {"coord_lease_store", NCOLUMNS,
								 (const Oid[]){INT8OID, TEXTOID, TEXTOID,
											   TEXTOID, TEXTOID, TIMESTAMPTZOID,
											   TIMESTAMPTZOID}};

/* LockRelationOid with a deadline. */
static bool
lock_relation(Oid relid, LOCKMODE mode, TimestampTz deadline)
{
	LockRef lock = {.mode = mode};

	if (ConditionalLockRelationOid(relid, mode))
		return true;

	SET_LOCKTAG_RELATION(lock.tag, MyDatabaseId, relid);
	if (GetCurrentTimestamp() >= deadline || !wait_for_lock(&lock, deadline))
		return false;

	/* Take it again the usual way, which reads the invalidations. */
	LockRelationOid(relid, mode);
	UnlockRelationOid(relid, mode);
	return true;
}

/* NULL if the table cannot be locked by the deadline. */
Relation
lease_store_open(Oid schema, LOCKMODE mode, TimestampTz deadline)
{
	Oid relid = catalog_lookup(schema, shape.name);

	if (!lock_relation(relid, mode, deadline))
		return NULL;
	return catalog_open(relid, NoLock, &shape);
}

static Lease *
copy_row(Relation store, HeapTuple tuple)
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

static List *
fetch(Relation store, const char *index, int nkeys, ScanKey keys, int limit)
{
	List *leases = NIL;
	LatestScan scan;
	HeapTuple tuple;

	latest_begin(&scan, store, index, nkeys, keys);
	while (list_length(leases) < limit && (tuple = latest_next(&scan)) != NULL)
		leases = lappend(leases, copy_row(store, tuple));
	latest_end(&scan);
	return leases;
}

static Lease *
first_live(List *leases)
{
	TimestampTz now = GetCurrentTimestamp();
	ListCell *cell;

	foreach(cell, leases)
	{
		Lease *lease = lfirst(cell);

		if (lease->expires_at > now)
			return lease;
	}
	return NULL;
}

Lease *
lease_live_by_token(Relation store, int64 token)
{
	ScanKeyData key;

	ScanKeyInit(&key, COLUMN_TOKEN + 1, BTEqualStrategyNumber, F_INT8EQ,
				Int64GetDatum(token));
	return first_live(fetch(store, "coord_lease_store_pkey", 1, &key, 1));
}

Lease *
lease_live_by_name(Relation store, text *scope, text *id)
{
	ScanKeyData keys[2];

	ScanKeyInit(&keys[0], COLUMN_SCOPE + 1, BTEqualStrategyNumber, F_TEXTEQ,
				PointerGetDatum(scope));
	ScanKeyInit(&keys[1], COLUMN_ID + 1, BTEqualStrategyNumber, F_TEXTEQ,
				PointerGetDatum(id));
	return first_live(
		fetch(store, "coord_lease_store_name", 2, keys, PG_INT32_MAX));
}

static List *
fetch_by_expiry(Relation store, StrategyNumber strategy, RegProcedure compare,
				int limit)
{
	ScanKeyData key;

	ScanKeyInit(&key, COLUMN_EXPIRES_AT + 1, strategy, compare,
				TimestampTzGetDatum(GetCurrentTimestamp()));
	return fetch(store, "coord_lease_store_expiry", 1, &key, limit);
}

List *
lease_all_live(Relation store)
{
	return fetch_by_expiry(store, BTGreaterStrategyNumber, F_TIMESTAMPTZ_GT,
						   PG_INT32_MAX);
}

/* False if the row has changed since it was read, or is being changed. */
bool
lease_lock_row(Relation store, Lease *lease)
{
	TupleTableSlot *slot = table_slot_create(store, NULL);
	TM_FailureData failure;
	TM_Result result =
		table_tuple_lock(store, &lease->tid, SnapshotAny, slot,
						 GetCurrentCommandId(true), LockTupleExclusive,
						 LockWaitSkip, 0, &failure);
	bool isnull;
	bool locked =
		result == TM_Ok && DatumGetInt64(slot_getattr(slot, COLUMN_TOKEN + 1,
													  &isnull)) == lease->token;

	ExecDropSingleTupleTableSlot(slot);
	return locked;
}

void
lease_write(Relation store, Lease *lease)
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

	catalog_store(store, &shape,
				  ItemPointerIsValid(&lease->tid) ? &lease->tid : NULL, values);
}

void
lease_delete(Relation store, Lease *lease)
{
	CatalogTupleDelete(store, &lease->tid);
	CommandCounterIncrement();
}

void
lease_sweep(Relation store)
{
	List *expired = fetch_by_expiry(store, BTLessEqualStrategyNumber,
									F_TIMESTAMPTZ_LE, SWEEP_CANDIDATES);
	int removed = 0;

	for (int i = 0; i < list_length(expired) && removed < SWEEP_ROWS; i++)
	{
		if (lease_lock_row(store, list_nth(expired, i)))
		{
			lease_delete(store, list_nth(expired, i));
			removed++;
		}
	}
}

/* False if the sequence cannot be locked by the deadline. */
bool
lease_draw_token(Oid schema, TimestampTz deadline, int64 *token)
{
	Oid sequence = catalog_lookup(schema, "coord_lease_tokens");

	if (!lock_relation(sequence, RowExclusiveLock, deadline))
		return false;
	*token = nextval_internal(sequence, false);
	return true;
}
