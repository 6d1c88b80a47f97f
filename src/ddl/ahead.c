/*
 * ahead.c
 *	  Doing a statement's slow steps before it takes its locks.
 *
 * An index is built concurrently, under a temporary name, and stays invalid.  The
 * statement's own index is later exchanged for it.
 *
 * For checks and NOT NULL, the rows are scanned while a temporary index collects
 * those that are written meanwhile and would break them.  That index is empty as a
 * rule, refuses no write, and leaves the statement only its entries to look at.
 *
 * A foreign key's rows are only scanned, so that a doomed key fails early.  A
 * temporary key would either cascade deletes, or refuse those that the real one
 * allows.
 *
 * All of it is in subtransactions.  If the enclosing one is rolled back, so is the
 * work: see helper_withdraw_since.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "nodes/makefuncs.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/fmgrprotos.h"
#include "utils/inval.h"
#include "utils/resowner.h"

#include "base/compat.h"
#include "catalog/pg_collation.h"
#include "ddl/ahead.h"
#include "job/helper.h"
#include "job/job.h"
#include "pace/pace.h"
#include "pace/slow.h"
#include "server/timeouts.h"
#include "server/verify.h"

#define ANNOUNCED_SIZE (128 * 1024) /* kB */
#define COLLECTING_INDEX "CREATE INDEX ON t ((1))"

typedef struct Batch
{
	List *work; /* of Ahead */
	bool own_snapshot_is_old;
	bool done;
	ResourceOwner caller;
} Batch;

/*
 * A build scans with the transaction's snapshot.  If that is an old one, the index
 * begins empty and ready, and gets all its entries as it catches up.
 */
static bool
needs_filling(const Ahead *ahead)
{
	return ahead->step->kind == STEP_INDEX && !IsolationUsesXactSnapshot();
}

static char *
breaks_conditions(const Step *step)
{
	BooleanTest *test = makeNode(BooleanTest);

	test->arg = stringToNode(step->signature);
	test->booltesttype = IS_FALSE;
	test->location = -1;
	return nodeToString(test);
}

/* Paced work.  Undoing it only releases the lock. */
static bool
create_temporary(void *arg)
{
	Ahead *ahead = arg;
	const Step *step = ahead->step;

	LockRelationOid(step->table, ShareLock);
	ahead->file = relation_form(step->table).relfilenode;
	ahead->index =
		step->kind == STEP_INDEX
			? helper_create(ahead->job, step->definition, step->tablespace,
							NULL, !needs_filling(ahead))
			: helper_create(ahead->job, COLLECTING_INDEX, InvalidOid,
							breaks_conditions(step), true);
	return false;
}

/* Has nobody dropped its index, or moved the rows from under it? */
bool
ahead_is_intact(const Ahead *ahead)
{
	return ahead->step->kind == STEP_FOREIGN_KEY ||
		   (index_state(ahead->index) != INDEX_GONE &&
			relation_form(ahead->step->table).relfilenode == ahead->file);
}

/* The server lets nobody speak during a scan, so say what is coming. */
static void
announce(const Ahead *ahead, const char *phase)
{
	if (relation_size(ahead->step->table) >= ANNOUNCED_SIZE)
		ereport(NOTICE,
				errmsg("%s %s, while the table stays in use", phase,
					   job_quoted(ahead->job)),
				errhint("See coord_ddl_jobs for its progress."),
				errhidecontext(true));
}

static void
scan(const Ahead *ahead)
{
	const Step *step = ahead->step;

	announce(ahead, step->kind == STEP_INDEX ? "building" : "checking");
	if (needs_filling(ahead))
		index_fill(ahead->index);
	else if (step->kind == STEP_ROWS)
		verify_rows(step->table, InvalidOid, step->conditions);
	else if (step->kind == STEP_FOREIGN_KEY)
		verify_foreign_key_unadded(step->foreign_key,
								   job_reserved_name(ahead->job));
}

/* If the work gives way, this lock outlasts it. */
static void
lock_table(Batch *batch, Oid table)
{
	ResourceOwner own = CurrentResourceOwner;

	LockRelationOid(table, ShareUpdateExclusiveLock);
	CurrentResourceOwner = batch->caller;
	LockRelationOid(table, ShareUpdateExclusiveLock);
	CurrentResourceOwner = own;
}

/* No unique index is ready, and so refuses anything, until all scans have passed. */
static void
do_slow_part(void *arg)
{
	Batch *batch = arg;
	List *indexes = NIL;
	TransactionId limit = InvalidTransactionId;
	IndexState state = INDEX_VALID_FOR_NEW;
	ListCell *cell;

	foreach(cell, batch->work)
	{
		const Ahead *ahead = lfirst(cell);
		Oid table = ahead->step->table;

		if (ahead->step->kind != STEP_INDEX)
			continue;
		lock_table(batch, table);
		if (!ahead_is_intact(ahead) || !relation_form(table).relhasindex)
			return; /* see index_announce */
		indexes = lappend(indexes, lfirst(cell));
	}

	foreach(cell, batch->work)
		scan(lfirst(cell));
	foreach(cell, indexes)
		helper_set_ready(((Ahead *) lfirst(cell))->index);
	AcceptInvalidationMessages();
	foreach(cell, indexes)
	{
		outwait_lockers(((Ahead *) lfirst(cell))->step->table, ShareLock, NULL);
		announce(lfirst(cell), "adding the newest rows to");
		limit = index_catch_up(((Ahead *) lfirst(cell))->index);
	}

	if (indexes != NIL && !batch->own_snapshot_is_old &&
		outwait_snapshots(limit, SNAPSHOT_PATIENCE))
		state = INDEX_VALID;
	foreach(cell, indexes)
		((Ahead *) lfirst(cell))->state = state;
	batch->done = true;
}

static bool
try_slow_part(void *arg)
{
	if (!slow_work_run(do_slow_part, arg, NO_DEADLINE))
		((Batch *) arg)->done = false;
	return false;
}

static char *
replace(const char *string, const char *from, const char *to)
{
	return TextDatumGetCString(DirectFunctionCall3Coll(
		replace_text, C_COLLATION_OID, CStringGetTextDatum(string),
		CStringGetTextDatum(from), CStringGetTextDatum(to)));
}

/* The error must be the plain statement's, down to the names. */
static void
rethrow_with_own_names(ErrorData *error, List *work)
{
	ListCell *cell;

	foreach(cell, work)
	{
		const Job *job = ((Ahead *) lfirst(cell))->job;
		const char *reserved = job_reserved_name(job);

		error->message = replace(error->message, reserved, job->name);
		if (error->constraint_name != NULL)
			error->constraint_name =
				replace(error->constraint_name, reserved, job->name);
	}
	ReThrowError(error);
}

/* List these Steps as jobs and make their temporary indexes.  Returns their Aheads. */
List *
ahead_begin(List *steps)
{
	List *work = NIL;
	ListCell *cell;

	foreach(cell, steps)
	{
		Ahead *ahead = palloc0(sizeof(Ahead));
		const Step *step = ahead->step = lfirst(cell);

		ahead->job = job_new(step->kind == STEP_INDEX ? &index_ahead_job
													  : &constraint_ahead_job,
							 step->table, InvalidOid);
		ahead->job->name = step->name;
		ahead->job->definition = step->definition;
		helper_list(ahead->job);
		if (step->kind != STEP_FOREIGN_KEY)
			pace_run(create_temporary, ahead, true, timeouts_lock());
		work = lappend(work, ahead);
	}
	return work;
}

/* False if it has given way to another's DDL, and must begin again. */
bool
ahead_do(List *work, bool own_snapshot_is_old)
{
	Batch batch = {work, own_snapshot_is_old, .caller = CurrentResourceOwner};
	ErrorData *error = subtransaction_try(try_slow_part, &batch);
	ListCell *cell;

	if (error != NULL)
		rethrow_with_own_names(error, work);

	/* The DDL that comes next must not adopt or copy a temporary index. */
	if (!batch.done)
		helper_withdraw_since(GetCurrentSubTransactionId());
	foreach(cell, work)
		relation_weaken_lock(((Ahead *) lfirst(cell))->step->table,
							 ShareUpdateExclusiveLock, NoLock);
	return batch.done;
}

/* The statement has run and has its locks.  "step" is what it has left undone. */
void
ahead_apply(const Ahead *ahead, const Step *step)
{
	Relation store = job_store_open(RowExclusiveLock);

	if (step->kind == STEP_INDEX)
	{
		index_substitute(ahead->index, step->object, ahead->state);
		if (ahead->state != INDEX_VALID)
			job_queue(job_new(&index_job, step->table, ahead->index));
	}
	else if (step->kind == STEP_ROWS)
	{
		verify_rows(step->table, ahead->index, step->conditions);
		index_remove(ahead->index);
	}
	else
	{
		constraint_set_not_valid(step->object);
		job_queue(job_new(&constraint_job, step->table, step->object));
	}
	job_end(store, ahead->job);
	table_close(store, NoLock);
}
