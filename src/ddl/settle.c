/*
 * settle.c
 *	  Completing jobs for a statement that needs them, or for a guard's release.
 *
 * A transaction that blocks no table waits for the jobs.  One that does would
 * stall traffic just as long by waiting, and may be in the jobs' way, so it does
 * them on the spot.  So does one that has queued them itself.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/namespace.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "core/report.h"
#include "ddl/hazard.h"
#include "ddl/settle.h"
#include "job/await.h"
#include "job/failure.h"
#include "job/job.h"
#include "job/worker.h"
#include "pace/pace.h"
#include "server/stepaside.h"
#include "server/timeouts.h"
#include "state/config.h"

typedef struct Wanted
{
	JobFilter filter;
	void *arg;
} Wanted;

/* The guard that is being released. */
typedef struct Release
{
	int64 key;
	TimestampTz since;
} Release;

/* All Jobs, or NIL if we cannot act.  Only who may have some waits for the store. */
static List *
look_at_jobs(void)
{
	Relation store;
	List *jobs;

	/* LOCK has no snapshot, and must take none. */
	if (!ActiveSnapshotSet() || IsInParallelMode() || RecoveryInProgress() ||
		(store = jobs_have_own() || config_guard_name[0] != '\0'
					 ? job_store_open(AccessShareLock)
					 : job_store_try_open()) == NULL)
		return NIL;
	jobs = jobs_find_all();
	table_close(store, AccessShareLock);
	return jobs;
}

static List *
select_jobs(List *jobs, Wanted wanted)
{
	List *selected = NIL;
	ListCell *cell;

	foreach(cell, jobs)
	{
		const Job *job = lfirst(cell);

		if (job->kind != NULL &&
			wanted.filter(job, job_leader(job, jobs), wanted.arg))
			selected = lappend(selected, lfirst(cell));
	}
	return selected;
}

/* A worker that has the table gives way to this lock.  True if it is done. */
static bool
finish_now(Job *job)
{
	Relation store = job_store_open(RowExclusiveLock);

	LockRelationOid(job->relid, ShareLock);
	if (job_find(job) != OBJECT_FINISHED && OidIsValid(job->found))
	{
		job->kind->finish_now(job);
		if (job_is_in_transaction(job) && job->kind != &retired_index_job)
			hazard_of_job(job->relid, job->definition);
	}
	if (job_find(job) == OBJECT_FINISHED)
		job_end(store, job);
	table_close(store, NoLock);
	return job->finding == OBJECT_FINISHED;
}

/* Paced work. */
static bool
finish_wanted(void *arg)
{
	List *jobs = jobs_find_all();
	ListCell *cell;

	foreach(cell, select_jobs(jobs, *(Wanted *) arg))
	{
		Job *job = lfirst(cell);
		Job *leader;

		if (job->finding == OBJECT_MISSING || job->finding == OBJECT_FINISHED ||
			!(job_is_own(job) || owns_table(job->relid, GetUserId())))
			continue;
		while ((leader = unconstify(Job *, job_leader(job, jobs))) != job &&
			   leader->finding == OBJECT_PENDING && leader->error == NULL &&
			   finish_now(leader))
			CHECK_FOR_INTERRUPTS();
		(void) finish_now(job);
	}
	(void) worker_engage(); /* for the jobs that stood back for these */
	return true;
}

static void
finish_on_the_spot(Wanted wanted)
{
	if (XactReadOnly || select_jobs(look_at_jobs(), wanted) == NIL)
		return;
	if (pacing_is_on())
		pace_run(finish_wanted, &wanted, true, timeouts_lock());
	else
		(void) finish_wanted(&wanted);
}

static bool
can_wait(void)
{
	return relations_locked(WRITE_BLOCKING_MODES) == NIL;
}

static bool
is_needed(const Job *job, const Job *leader, void *arg)
{
	const Needs *needs = arg;

	/* In the middle of a restore, a partitioned index has none of its parts. */
	if (leader->kind == job->kind && leader->finding == OBJECT_MISSING)
		return false;
	return (job->finding == OBJECT_PENDING || job->finding == OBJECT_BUILT) &&
		   job->kind->is_needed(job, needs);
}

/* A query is not failed for a job's error, nor held up for a background index. */
static bool
is_needed_by_query(const Job *job, const Job *leader, void *arg)
{
	return job_is_own(job) && leader->error == NULL && !job->background &&
		   is_needed(job, leader, arg);
}

static void
settle(List *jobs, Wanted wanted)
{
	if (select_jobs(jobs, wanted) == NIL)
		return;
	if (can_wait())
		(void) jobs_await(wanted.filter, wanted.arg);
	finish_on_the_spot(wanted);
}

void
settle_statement(const Node *node, const Statement *statement)
{
	Needs needs = needs_of_statement(node, statement);

	if (needs.needs != 0)
		settle(look_at_jobs(), (Wanted){is_needed, &needs});
}

/* Did the job come after the statement began, or is it another owner's? */
static bool
was_missed(const Job *job, const Job *leader, void *arg)
{
	return !job_is_own(job) && is_needed(job, leader, arg) &&
		   ((job->xid != 0 && XidInMVCCSnapshot((TransactionId) job->xid,
												GetActiveSnapshot())) ||
			(job->kind != &constraint_job &&
			 !owns_table(job->relid, GetUserId())));
}

/*
 * After a statement, under its snapshot.  It may have waited for a transaction that
 * left jobs.  LIKE copies, and parents adopt, indexes and constraints.  So it may
 * then have taken an unfinished one, or given a good one to a retired index.
 */
void
settle_recheck(const Node *node, const Statement *statement)
{
	bool copies =
		IsA(node, CreateStmt) && ((const CreateStmt *) node)->partbound == NULL;
	Needs needs;
	ListCell *cell;

	if (!(copies || IsA(node, IndexStmt) || IsA(node, AlterTableStmt)) ||
		statement->treatment == TREAT_CONCURRENT)
		return;
	needs = needs_of_statement(node, statement);
	if (needs.needs == 0 || needs.columns != NIL ||
		(!copies && list_length(needs.tables) < 2))
		return;

	foreach(cell, select_jobs(look_at_jobs(), (Wanted){was_missed, &needs}))
		ereport(
			ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			errmsg("the unfinished job of %s is in the way of this statement",
				   job_quoted(lfirst(cell))),
			errhint("Nothing was changed; try again."),
			errreason("coord_ddl_timeout"));
}

/* From the planner hook, which is before the query's snapshot is taken. */
void
settle_query(Query *query)
{
	ListCell *cell;

	foreach(cell, needs_of_query(query))
	{
		List *jobs = look_at_jobs();

		jobs_forget_own(jobs);
		settle(jobs, (Wanted){is_needed_by_query, lfirst(cell)});
	}
}

/* Is it the caller's, and has it an index that does not exist now? */
static bool
lacks_index(const Job *job)
{
	return job->finding == OBJECT_MISSING && job->kind != NULL &&
		   job->kind->restore != NULL && OidIsValid(job->relid) &&
		   owns_table(job->relid, GetUserId());
}

static bool
names_index(const Statement *statement, const Job *job)
{
	Oid schema = get_rel_namespace(job->relid);
	ListCell *cell;

	foreach(cell, statement->tables)
	{
		const RangeVar *name = lfirst(cell);

		if (strcmp(name->relname, job->name) == 0 &&
			!OidIsValid(relation_find(name)) &&
			(name->schemaname != NULL
				 ? LookupNamespaceNoError(name->schemaname) == schema
				 : list_member_oid(fetch_search_path(false), schema)))
			return true;
	}
	return false;
}

/* After DROP INDEX: a job that knew the index only by name must not bring it back. */
void
settle_dropped_indexes(const Statement *statement)
{
	ListCell *cell;

	foreach(cell, look_at_jobs())
	{
		if (lacks_index(lfirst(cell)) && names_index(statement, lfirst(cell)))
		{
			Relation store = job_store_open(RowExclusiveLock);

			job_end(store, lfirst(cell));
			table_close(store, NoLock);
			(void) worker_engage();
		}
	}
}

/* Paced work. */
static bool
restore_index(void *arg)
{
	Relation store = job_store_open(RowExclusiveLock);
	Job job = *(Job *) arg;

	LockRelationOid(job.relid, ShareLock);
	if (job_find(&job) == OBJECT_MISSING)
		job.kind->restore(&job);
	(void) job_update(store, &job, JOB_PLACE, true);
	table_close(store, NoLock);
	relation_weaken_lock(job.relid, ShareLock, ShareUpdateExclusiveLock);
	(void) worker_engage();
	return true;
}

static bool
try_to_restore(void *job)
{
	pace_run(restore_index, job, true, timeouts_lock());
	return true;
}

/*
 * A migration must find the indexes that a dump has left out, and that of a
 * failed job if it names it or may change its definition.  If one cannot be made,
 * its job will say why.
 */
void
settle_missing_indexes(const Node *node, const Statement *statement)
{
	List *jobs =
		statement->tables != NIL && !XactReadOnly ? look_at_jobs() : NIL;
	List *tables = jobs != NIL ? statement_tables(statement) : NIL;
	ListCell *cell;

	foreach(cell, jobs)
	{
		Job *job = lfirst(cell);
		ErrorData *error;

		if (!lacks_index(job))
			continue;
		if (names_index(statement, job))
			tables = list_concat(tables, relation_family(job->relid));
		else if ((job->error != NULL && !statement_moves_columns(node)) ||
				 !list_member_oid(tables, job->relid))
			continue;

		error = subtransaction_try(try_to_restore, job);
		if (error != NULL && error_is_interruption(error))
			ReThrowError(error);
	}
}

/*
 * Besides this connection's jobs, a release answers for those that a holder which
 * died has left.  That of dbcoord-run also answers for its command's.
 */
static bool
is_for_release(const Job *job, const Job *leader, void *arg)
{
	const Release *release = arg;

	return !job->background && !leader->background &&
		   (job_is_own(job) || job->guard == release->key ||
			(job->guard == 0 && config_guard_name[0] != '\0' &&
			 job->queued_at >= release->since));
}

static bool
cannot_be_awaited(const Job *job, const Job *leader, void *arg)
{
	return job->finding == OBJECT_PENDING && leader->error == NULL &&
		   is_for_release(job, leader, arg) &&
		   (job_is_in_transaction(job) ? job_is_own(job) : !can_wait());
}

/* Our snapshot would keep each index from being of use to all. */
static const char *
await_release(FunctionCallInfo fcinfo, Release *release)
{
	bool aside = stepaside_why_not(fcinfo) == NULL;
	const char *volatile gave_up = NULL;

	if (aside)
		stepaside_begin();
	PG_TRY();
	{
		gave_up = jobs_await(is_for_release, release);
	}
	PG_FINALLY();
	{
		if (aside)
			stepaside_end();
	}
	PG_END_TRY();
	return gave_up;
}

/* Had the job failed before this holder came, so that its guard warned of it? */
static bool
is_old_failure(const Job *job, List *before, const Release *release)
{
	ListCell *cell;

	foreach(cell, before)
	{
		const Job *then = lfirst(cell);

		if (memcmp(&then->id, &job->id, sizeof(pg_uuid_t)) == 0)
			return then->error != NULL && job_failure_was_told(job) &&
				   !job_is_own(job) && job->queued_at < release->since;
	}
	return false;
}

/* Complete a guard's jobs, and raise the error of one that has failed. */
void
settle_release(FunctionCallInfo fcinfo, int64 key, TimestampTz since)
{
	Release release = {key, since};
	Wanted wanted = {is_for_release, &release};
	List *before = select_jobs(look_at_jobs(), wanted);
	const char *gave_up;
	const Job *failed = NULL;
	ListCell *cell;

	if (before == NIL)
		return;

	finish_on_the_spot((Wanted){cannot_be_awaited, &release});
	if ((gave_up = await_release(fcinfo, &release)) != NULL)
		ereport(WARNING, errcode(ERRCODE_WARNING),
				errmsg("stopped waiting for the migration's jobs, which go on"),
				errdetail_internal("%s", gave_up));

	foreach(cell, select_jobs(look_at_jobs(), wanted))
	{
		const Job *job = lfirst(cell);

		if (job->error != NULL && !is_old_failure(job, before, &release))
			failed = job;
	}
	if (failed != NULL)
	{
		jobs_forget_own(NIL);
		job_report_failure(ERROR, failed);
	}
}
