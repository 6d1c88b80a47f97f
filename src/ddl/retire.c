/*
 * retire.c
 *	  DROP INDEX that blocks nobody, and leaves no query without an index.
 *
 * The index only gives up its name, and a job drops it later.  The statement still
 * runs, without that index in its list, so that every hook and event trigger sees
 * it.  Our own event trigger tells the others of the index as of a dropped one.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/index.h"
#include "commands/event_trigger.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"

#include "ddl/online.h"
#include "ddl/retire.h"
#include "job/follow.h"
#include "job/job.h"
#include "job/worker.h"
#include "pace/pace.h"
#include "plan/plan.h"
#include "server/timeouts.h"

/* The indexes of the statement that is beginning. */
static List *retiring;

/* From the event trigger at the start of a statement. */
void
retire_now(void)
{
	ListCell *cell;
	ListCell *part;

	foreach(cell, retiring)
	{
		foreach(part, relation_family(lfirst_oid(cell)))
			EventTriggerSQLDropAddObject(&(ObjectAddress){RelationRelationId,
														  lfirst_oid(part)},
										 lfirst_oid(part) == lfirst_oid(cell),
										 false);
		job_queue(index_retire(lfirst_oid(cell)));
	}
	retiring = NIL;
}

/* The index of this name if it can retire, with its tables locked against DDL. */
static Oid
lock_for_retirement(List *name)
{
	bool big = false;
	Oid index = plan_retirement(name, &big);
	ListCell *cell;

	if (!big)
		return InvalidOid;
	foreach(cell, relation_family(IndexGetRelation(index, true)))
		LockRelationOid(lfirst_oid(cell), ShareUpdateExclusiveLock);
	LockRelationOid(index, ShareUpdateExclusiveLock);
	return plan_retirement(name, &big) == index ? index : InvalidOid;
}

/* Paced work. */
static bool
run_without_them(void *arg)
{
	UtilityCall copy = statement_copy(arg);
	DropStmt *statement = (DropStmt *) copy.statement->utilityStmt;
	List *indexes = NIL;
	ListCell *cell;

	foreach(cell, statement->objects)
	{
		Oid index = lock_for_retirement(lfirst(cell));

		if (!OidIsValid(index))
			continue;
		indexes = list_append_unique_oid(indexes, index);
		statement->objects = foreach_delete_current(statement->objects, cell);
	}

	LockRelationOid(job_store_oid(), RowExclusiveLock);
	follow_enable();
	retiring = indexes;
	PG_TRY();
	{
		utility_run(&copy);
		retire_now(); /* if event triggers are turned off */
	}
	PG_FINALLY();
	{
		retiring = NIL;
	}
	PG_END_TRY();
	return true;
}

/* False if the statement is not run, as it has no index that can retire. */
bool
retire_run(const UtilityCall *call, bool undoable)
{
	int small = 0;
	int big = 0;
	List *names = plan_dropped_indexes(call->statement->utilityStmt);
	ListCell *cell;

	foreach(cell, names)
	{
		bool is_big = false;

		if (OidIsValid(plan_retirement(lfirst(cell), &is_big)))
			*(is_big ? &big : &small) += 1;
	}

	if (big > 0 && OidIsValid(job_store_oid()) && worker_engage())
		pace_run(run_without_them, unconstify(UtilityCall *, call), undoable,
				 timeouts_lock());
	else if (small > 0 && small == list_length(names))
	{
		int blocked = list_length(relations_locked(WRITE_BLOCKING_MODES));

		pace_run(utility_run_copy, unconstify(UtilityCall *, call), undoable,
				 timeouts_lock());
		online_excuse_since(blocked);
	}
	else
		return false;
	return true;
}
