/*
 * lease_store.c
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
#include "server/rowlock.h"

/* Every new lease removes up to this many expired ones, so none pile up. */
#define SWEEP_ROWS 8

/* A sweep that passes more versions than this spares the next ones the trip. */
#define LONG_SWEEP 256
#define SHORTCUT_LIFETIME (10000 * MSEC)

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

/* "obstacle" may be NULL. */
static bool
lock_relation(Oid relid, LOCKMODE mode, LockRef *obstacle)
{
	if (ConditionalLockRelationOid(relid, mode))
		return true;
	if (obstacle != NULL)
	{
		*obstacle = (LockRef){.mode = mode};
		SET_LOCKTAG_RELATION(obstacle->tag, MyDatabaseId, relid);
	}
	return false;
}

/* Close it with the same mode: a change takes a lock of its own to keep. */
Relation
lease_store_open(Oid schema, LOCKMODE mode, LockRef *obstacle)
{
	Oid relid = catalog_lookup(schema, shape.name);

	if (!lock_relation(relid, mode, obstacle))
		return NULL;
	return catalog_open(relid, NoLock, &shape);
}

static void
keep_locked(Relation store)
{
	LockRelationOid(RelationGetRelid(store), RowExclusiveLock);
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
fetch(Relation store, const char *index, int nkeys, ScanKey keys)
{
	List *leases = NIL;
	LatestScan scan;
	HeapTuple tuple;

	latest_begin(&scan, store, index, nkeys, keys);
	while ((tuple = latest_next(&scan)) != NULL)
		leases = lappend(leases, copy_row(store, tuple));
	latest_end(&scan);
	return leases;
}

Lease *
lease_live_by_token(Relation store, int64 token)
{
	ScanKeyData key;
	List *found;

	ScanKeyInit(&key, COLUMN_TOKEN + 1, BTEqualStrategyNumber, F_INT8EQ,
				Int64GetDatum(token));
	found = fetch(store, "coord_lease_store_pkey", 1, &key);
	return found != NIL && lease_is_live(linitial(found)) ? linitial(found)
														  : NULL;
}

/* A name's rows, expired ones too. */
List *
lease_all_named(Relation store, text *scope, text *id)
{
	ScanKeyData keys[2];

	ScanKeyInit(&keys[0], COLUMN_ID + 1, BTEqualStrategyNumber, F_TEXTEQ,
				PointerGetDatum(id));
	ScanKeyInit(&keys[1], COLUMN_SCOPE + 1, BTEqualStrategyNumber, F_TEXTEQ,
				PointerGetDatum(scope));
	return fetch(store, "coord_lease_store_name", 2, keys);
}

List *
lease_all_live(Relation store)
{
	ScanKeyData key;

	ScanKeyInit(&key, COLUMN_EXPIRES_AT + 1, BTGreaterStrategyNumber,
				F_TIMESTAMPTZ_GT, TimestampTzGetDatum(GetCurrentTimestamp()));
	return fetch(store, "coord_lease_store_expiry", 1, &key);
}

/* Make sure that lease_write or lease_delete of a live lease will not wait. */
bool
lease_lock_row(Relation store, Lease *lease, LockRef *obstacle)
{
	TupleTableSlot *slot = table_slot_create(store, NULL);
	TM_FailureData failure;
	TM_Result result =
		table_tuple_lock(store, &lease->tid, SnapshotAny, slot,
						 GetCurrentCommandId(true), LockTupleExclusive,
						 LockWaitSkip, 0, &failure);

	ExecDropSingleTupleTableSlot(slot);

	/* If it has just expired, a sweep may have it: do not wait for that. */
	if (result == TM_WouldBlock && lease_is_live(lease))
	{
		RowUsers users = row_users(store, &lease->tid);

		if (users.others)
			*obstacle = users.end_of_other;
	}
	return result == TM_Ok;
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

	keep_locked(store);
	catalog_store(store, &shape,
				  ItemPointerIsValid(&lease->tid) ? &lease->tid : NULL, values);
}

void
lease_delete(Relation store, Lease *lease)
{
	keep_locked(store);
	CatalogTupleDelete(store, &lease->tid);
	CommandCounterIncrement();
}

/* With no lock first, so that others never see it as more than a deletion. */
static TM_Result
delete_if_unused(Relation store, ItemPointer tid)
{
	TM_FailureData failure;
	TM_Result result =
		table_tuple_delete(store, tid, GetCurrentCommandId(true), SnapshotAny,
						   InvalidSnapshot, false, &failure, false);

	if (result == TM_Ok)
	{
		keep_locked(store);
		CommandCounterIncrement();
	}
	return result;
}

/* Delete an expired row, unless another transaction is doing just that. */
static bool
bury(Relation store, Lease *expired, LockRef *obstacle)
{
	TM_Result result = delete_if_unused(store, &expired->tid);
	RowUsers users;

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
 * Delete a few expired rows, oldest first.
 *
 * While any old snapshot lives, a pg_dump's for one, the index keeps every
 * version that was deleted since.  Passing them all for each new lease would
 * take quadratic time, so after a long sweep this backend goes on for a while
 * from where it stopped.
 */
static void
sweep(Relation store)
{
	static TimestampTz stopped_at;
	static TimestampTz shortcut_until;
	TimestampTz now = GetCurrentTimestamp();
	bool shortcut = now < shortcut_until;
	int64 in_use = 0;
	int removed = 0;
	ScanKeyData keys[2];
	LatestScan scan;
	HeapTuple tuple;

	ScanKeyInit(&keys[0], COLUMN_EXPIRES_AT + 1, BTGreaterEqualStrategyNumber,
				F_TIMESTAMPTZ_GE,
				TimestampTzGetDatum(shortcut ? stopped_at : DT_NOBEGIN));
	ScanKeyInit(&keys[1], COLUMN_EXPIRES_AT + 1, BTLessEqualStrategyNumber,
				F_TIMESTAMPTZ_LE, TimestampTzGetDatum(now));

	stopped_at = now;
	latest_begin(&scan, store, "coord_lease_store_expiry", 2, keys);
	while (removed < SWEEP_ROWS && (tuple = latest_next(&scan)) != NULL)
	{
		Lease *expired = copy_row(store, tuple);

		if (delete_if_unused(store, &expired->tid) != TM_Ok)
			in_use++;
		else if (++removed == SWEEP_ROWS)
			stopped_at = expired->expires_at;
	}
	if (!shortcut && scan.passed + in_use > LONG_SWEEP)
		shortcut_until = now + SHORTCUT_LIFETIME;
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
		catalog_lookup(RelationGetNamespace(store), "coord_lease_tokens");
	ListCell *cell;

	if (!lock_relation(sequence, RowExclusiveLock, obstacle))
		return false;
	foreach(cell, predecessors)
	{
		if (!bury(store, lfirst(cell), obstacle))
		{
			UnlockRelationOid(sequence, RowExclusiveLock);
			return false;
		}
	}
	sweep(store);

	/* The time starts last, so that it is the owner's in full. */
	lease->token = nextval_internal(sequence, false);
	lease->acquired_at = GetCurrentTimestamp();
	lease->expires_at = lease->acquired_at + ttl;
	lease_write(store, lease);
	return true;
}
