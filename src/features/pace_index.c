/*
 * pace_index.c
 *	  Concurrent index builds under pacing.
 *
 * They wait for every older transaction but stall nobody, so lock_timeout only
 * does harm: it leaves an invalid index, which IF NOT EXISTS would then skip.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/pg_index.h"
#include "commands/tablecmds.h"
#include "nodes/makefuncs.h"
#include "storage/lmgr.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "features/pace_attempt.h"
#include "features/pace_index.h"
#include "server/alarm.h"
#include "server/catalog.h"

/* A copy of an index's row, or NULL.  The caches may not have heard of it. */
static HeapTuple
latest_index_row(Oid index)
{
	Relation pg_index = table_open(IndexRelationId, AccessShareLock);
	ScanKeyData key;
	LatestScan scan;
	HeapTuple row;

	ScanKeyInit(&key, Anum_pg_index_indexrelid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(index));
	latest_begin(&scan, pg_index, "pg_index_indexrelid_index", 1, &key);
	row = heap_copytuple(latest_next(&scan));
	latest_end(&scan);
	table_close(pg_index, AccessShareLock);
	return row;
}

/* Has the table, which we have locked, an invalid index of that name? */
static bool
has_invalid_index(Oid table, const char *name)
{
	Oid index = get_relname_relid(name, get_rel_namespace(table));
	HeapTuple row;

	/* A partitioned index is invalid until all its partitions are attached. */
	if (get_rel_relkind(index) != RELKIND_INDEX ||
		IndexGetRelation(index, true) != table)
		return false;

	/* A build unlocks the table before it commits its index as valid. */
	row = latest_index_row(index);
	if (row != NULL && !(row->t_data->t_infomask & HEAP_XMAX_INVALID) &&
		!HEAP_XMAX_IS_LOCKED_ONLY(row->t_data->t_infomask))
	{
		XactLockTableWait(HeapTupleHeaderGetUpdateXid(row->t_data), NULL, NULL,
						  XLTW_None);
		row = latest_index_row(index);
	}
	return row != NULL && !((Form_pg_index) GETSTRUCT(row))->indisvalid;
}

/* As CREATE INDEX does, with the same errors. */
static Oid
look_up_table(const IndexStmt *statement, LOCKMODE mode)
{
	return RangeVarGetRelidExtended(statement->relation, mode, 0,
									RangeVarCallbackOwnsRelation, NULL);
}

/*
 * Get the lock that any build of the table's indexes holds throughout.  That
 * build would wait for our snapshot, so like it we commit and go on without.
 * If this returns true, the active snapshot is ours and not the portal's.
 */
static bool
outwait_builders(Oid table)
{
	MemoryContext context = CurrentMemoryContext;

	if (ConditionalLockRelationOid(table, ShareUpdateExclusiveLock))
		return false;

	PopActiveSnapshot();
	CommitTransactionCommand();
	StartTransactionCommand();
	MemoryContextSwitchTo(context);
	LockRelationOid(table, ShareUpdateExclusiveLock);
	PushActiveSnapshot(GetTransactionSnapshot());
	return true;
}

static void
reindex(const UtilityCall *call, Oid table, char *name)
{
	ReindexStmt *statement = makeNode(ReindexStmt);
	UtilityCall repair = *call;

	statement->kind = REINDEX_OBJECT_INDEX;
	statement->relation =
		makeRangeVar(get_namespace_name(get_rel_namespace(table)), name, -1);
	statement->params = list_make1(makeDefElem("concurrently", NULL, -1));

	repair.statement = copyObject(call->statement);
	repair.statement->utilityStmt = (Node *) statement;
	repair.read_only_tree = false;
	repair.completion = NULL;
	utility_run(&repair);
}

static void
create_or_repair(const UtilityCall *call, const IndexStmt *statement)
{
	bool own_snapshot;
	Oid table;

	PreventInTransactionBlock(true, "CREATE INDEX CONCURRENTLY");
	own_snapshot = outwait_builders(look_up_table(statement, NoLock));

	/* By now the name may mean another table. */
	table = look_up_table(statement, ShareUpdateExclusiveLock);
	if (has_invalid_index(table, statement->idxname))
	{
		ereport(NOTICE,
				errmsg("index \"%s\" exists but is invalid, rebuilding it",
					   statement->idxname));
		reindex(call, table, statement->idxname);
	}
	else
		utility_run(call);

	/* A build has popped it, but a statement that skipped has not. */
	if (own_snapshot && ActiveSnapshotSet())
		PopActiveSnapshot();
}

/* Where the statement must fail, it is left to say so. */
static bool
may_repair(const UtilityCall *call)
{
	const Node *node = call->statement->utilityStmt;

	return IsA(node, IndexStmt) && ((const IndexStmt *) node)->if_not_exists &&
		   !XactReadOnly &&
		   !IsInTransactionBlock(call->context == PROCESS_UTILITY_TOPLEVEL);
}

/* An AlarmCheck that never rings. */
static TimestampTz
keep_exempt(void *arg, TimestampTz now)
{
	return now + disarm_lock_timeout();
}

void
pace_concurrent(const UtilityCall *call)
{
	Alarm alarm;

	alarm_start(&alarm, GetCurrentTimestamp(), keep_exempt, NULL);
	PG_TRY();
	{
		if (may_repair(call))
			create_or_repair(call, (IndexStmt *) call->statement->utilityStmt);
		else
			utility_run(call);
	}
	PG_FINALLY();
	{
		alarm_stop(&alarm);
	}
	PG_END_TRY();
}
