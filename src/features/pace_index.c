/*
 * pace_index.c
 *	  Concurrent index builds under pacing.
 *
 * They wait for every older transaction but stall nobody, so lock_timeout only
 * does harm: it leaves an invalid index, which IF NOT EXISTS would then skip.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/index.h"
#include "catalog/namespace.h"
#include "commands/tablecmds.h"
#include "nodes/makefuncs.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "features/pace_index.h"

/* The invalid index of that name on that table, or InvalidOid. */
static Oid
find_invalid_index(Oid table, const char *name)
{
	Oid index = get_relname_relid(name, get_rel_namespace(table));

	if (get_rel_relkind(index) == RELKIND_INDEX &&
		IndexGetRelation(index, true) == table && !get_index_isvalid(index))
		return index;
	return InvalidOid;
}

/*
 * Get the lock that any build of the table's indexes holds throughout.  That
 * build would wait for our snapshot, so like it we commit and go on without.
 */
static void
outwait_builders(Oid table)
{
	if (ConditionalLockRelationOid(table, ShareUpdateExclusiveLock))
		return;

	PopActiveSnapshot();
	CommitTransactionCommand();
	StartTransactionCommand();
	LockRelationOid(table, ShareUpdateExclusiveLock);
	PushActiveSnapshot(GetTransactionSnapshot());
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

/* Returns whether the statement has been dealt with. */
static bool
repair_leftover(const UtilityCall *call, const IndexStmt *statement)
{
	MemoryContext context = CurrentMemoryContext;
	Oid table;

	/* Where the statement itself must fail, leave it to say so. */
	if (!statement->if_not_exists || XactReadOnly ||
		IsInTransactionBlock(call->context == PROCESS_UTILITY_TOPLEVEL))
		return false;

	table = RangeVarGetRelidExtended(statement->relation, NoLock, 0,
									 RangeVarCallbackOwnsRelation, NULL);
	if (!OidIsValid(find_invalid_index(table, statement->idxname)))
		return false;

	PreventInTransactionBlock(true, "CREATE INDEX CONCURRENTLY");
	outwait_builders(table);
	MemoryContextSwitchTo(context);
	if (!OidIsValid(find_invalid_index(table, statement->idxname)))
		return false;

	ereport(NOTICE, errmsg("index \"%s\" exists but is invalid, rebuilding it",
						   statement->idxname));
	reindex(call, table, statement->idxname);
	return true;
}

void
pace_concurrent(const UtilityCall *call)
{
	const Node *node = call->statement->utilityStmt;
	int lock_timeout = LockTimeout;

	LockTimeout = 0;
	PG_TRY();
	{
		if (!IsA(node, IndexStmt) ||
			!repair_leftover(call, (const IndexStmt *) node))
			utility_run(call);
	}
	PG_FINALLY();
	{
		LockTimeout = lock_timeout;
	}
	PG_END_TRY();
}
