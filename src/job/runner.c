/*
 * runner.c
 *	  Doing the jobs that are due, one at a time.
 *
 * A worker does this, or coord_ddl_finish when there can be none.  A job is a
 * series of stages, each a transaction of its own.  A stage also has a
 * subtransaction, so that a procedure can roll it back and go on.
 *
 * Locking: whoever does a job holds an advisory lock for its table.  Nobody waits
 * for that.  No job is overlooked all the same, since its holder looks for jobs
 * again after releasing it.  From its second stage on, a job also holds the
 * table's ShareUpdateExclusiveLock, which keeps its object from being changed.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/lmgr.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "core/call.h"
#include "job/failure.h"
#include "job/follow.h"
#include "job/job.h"
#include "job/runner.h"
#include "job/worker.h"
#include "pace/pace.h"
#include "pace/slow.h"
#include "server/build.h"
#include "server/holdup.h"
#include "server/process.h"
#include "server/timeouts.h"
#include "state/duty.h"
#include "state/events.h"

/* After giving way.  It doubles, so that a long migration wastes little work. */
#define FIRST_PAUSE (100 * MSEC)
#define LONGEST_PAUSE (10000 * MSEC)

/* A job that crashes the server must not do so for ever. */
#define MAX_INTERRUPTIONS 5

typedef struct Run
{
	Job *job;
	Instant deadline;
	Stage stage;
	LockRelId table;
	bool table_locked;
	bool done;	  /* no stage is left */
	bool stopped; /* it gave way, or ran out of time */
	bool ended;	  /* its row is deleted */
} Run;

/* No pool's timeout applies to a job, and it needs a new snapshot for each scan. */
void
job_commit(void)
{
	procedure_commit();
	timeouts_stop_transaction();
	XactIsoLevel = XACT_READ_COMMITTED;
}

static bool
restore_object(void *arg)
{
	Job *job = arg;

	if (job->kind->restore == NULL || !OidIsValid(job->relid))
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
				errmsg("%s does not exist", job_quoted(job)));
	job->kind->restore(job);
	return true;
}

/* The first stage: lock the table, and see what is left to do. */
static void
begin(Run *run, Relation store)
{
	Job *job;

	/* Wait with no snapshot, or a build that has the table would wait for us. */
	if (!ConditionalLockRelationOid(run->table.relId, ShareUpdateExclusiveLock))
	{
		worker_add();
		InvalidateCatalogSnapshot();
		LockRelationOid(run->table.relId, ShareUpdateExclusiveLock);
	}

	job = job_reread(store, run->job);
	run->done = true;
	if (job == NULL)
		return;
	run->job = job;
	if (job_find(job) == OBJECT_FINISHED || job->relid != run->table.relId)
		return;

	PushActiveSnapshot(GetTransactionSnapshot());
	if (job->error != NULL && job->finding == OBJECT_PENDING &&
		job_is_due(job, NIL))
		job->kind->give_up(job);
	else if (job->error == NULL && job->interruptions >= MAX_INTERRUPTIONS)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("its process has died %d times", job->interruptions));
	else if (job->error == NULL && job->finding == OBJECT_MISSING)
		pace_run(restore_object, job, true, JOB_LOCK_TIMEOUT);
	else if (job->error == NULL || job->finding == OBJECT_BUILT)
	{
		LockRelationIdForSession(&run->table, ShareUpdateExclusiveLock);
		run->table_locked = true;
		run->done = false;
	}
	if (run->done)
		(void) job_update(store, job, JOB_PLACE, true);
	PopActiveSnapshot();
}

static void
do_stage(void *arg)
{
	Run *run = arg;
	Relation store = job_store_open(AccessShareLock);

	if (store == NULL)
	{
		run->done = true;
		return;
	}

	if (!run->table_locked)
		begin(run, store);
	else
	{
		run->done = run->job->kind->advance(run->job, &run->stage);
		run->stage.number++;
	}

	/* A partitioned index stays invalid if it has adopted an invalid part. */
	if (run->done &&
		(job_find(run->job) == OBJECT_FINISHED ||
		 (run->table_locked && run->job->finding == OBJECT_PENDING)))
	{
		PushActiveSnapshot(GetTransactionSnapshot());
		job_end(store, run->job);
		PopActiveSnapshot();
		run->ended = true;
	}
	table_close(store, AccessShareLock);
}

static bool
try_stage(void *arg)
{
	Run *run = arg;

	run->stopped = !slow_work_run(do_stage, run, run->deadline);
	return !run->stopped;
}

/* No alarm watches this, so it must not wait.  False if the row is in use. */
static bool
record(Job *job, uint32 columns, const ErrorData *error)
{
	Relation store = job_store_try_open();
	bool recorded = false;

	if (store != NULL)
	{
		PushActiveSnapshot(GetTransactionSnapshot());
		recorded = job_update(store, job, columns, false);
		if (recorded)
			follow_enable();
		if (recorded && error != NULL)
		{
			job_set_error(job, unpack_sql_state(error->sqlerrcode),
						  error->message, error->detail);
			(void) job_update(store, job, JOB_FAILURE, false);
		}
		PopActiveSnapshot();
		table_close(store, AccessShareLock);
	}
	job_commit();
	return recorded;
}

/* Events are not private enough for an error's words, so those go to the log. */
static void
note_event(const Run *run, const ErrorData *error, Duration took)
{
	const Job *job = run->job;
	const char *end = run->ended ? "is finished" : "gave way";

	if (error != NULL)
	{
		ereport(LOG_SERVER_ONLY, errcode(error->sqlerrcode),
				errmsg("could not finish %s: %s", job_quoted(job),
					   error->message),
				error->detail != NULL ? errdetail_internal("%s", error->detail)
									  : 0);
		end = error->sqlerrcode == ERRCODE_QUERY_CANCELED
				  ? "is paused"
				  : psprintf("failed with SQLSTATE %s",
							 unpack_sql_state(error->sqlerrcode));
	}
	if (error != NULL || run->ended || run->stopped)
		events_note(EVENT_DDL_JOB,
					&(LockName){utf8_from_cstring(SCOPE_LANE),
								utf8_from_server_cstring(job->table_name)},
					took,
					psprintf("%s %s %s", job->kind->noun,
							 id_quoted(utf8_from_server_cstring(job->name)),
							 end));
}

/* Returns the error that fails the job, or NULL. */
static ErrorData *
run_stages(Run *run)
{
	ErrorData *error = NULL;

	while (error == NULL && !run->done && !run->stopped)
	{
		error = subtransaction_try(try_stage, run);

		/* A caller's cancel is for the call.  That of a worker pauses its job. */
		if (error != NULL && error->sqlerrcode == ERRCODE_QUERY_CANCELED &&
			!am_job_worker)
			ReThrowError(error);

		/* A full disk must be freed before anything else can be written. */
		if (error != NULL && run->stage.is_filling)
			index_empty(run->job->found);
		job_commit();
	}
	if (error != NULL || run->stopped)
		run->ended = false;
	if (error == NULL || error->sqlerrcode == ERRCODE_QUERY_CANCELED ||
		!error_is_interruption(error))
		return error;
	run->stopped = true;
	return NULL;
}

/* Returns false if it has to be tried again after a pause. */
static bool
run_job(Job *job, Instant deadline)
{
	Run run = {job, deadline, .table = {job->relid, MyDatabaseId}};
	bool had_failed = job->error != NULL;
	Instant began = instant_now();
	ErrorData *error;

	job->attempts += !had_failed && job->attempts < PG_INT32_MAX;
	job->interruptions += job->pid != 0 && job->interruptions < PG_INT32_MAX;
	job->pid = MyProcPid;
	worker_answer_for(job->relid);
	if (!record(job,
				COLUMN_BIT(JOB_ATTEMPTS) | COLUMN_BIT(JOB_INTERRUPTIONS) |
					COLUMN_BIT(JOB_PID),
				NULL))
		return false;

	/* After an error, the abort releases even a session's lock on a table. */
	error = run_stages(&run);
	if (run.table_locked)
		UnlockRelationIdForSession(&run.table, ShareUpdateExclusiveLock);
	pgstat_progress_end_command();

	note_event(&run, error, instant_now() - began);
	run.job->pid = 0;
	return record(run.job, COLUMN_BIT(JOB_PID), had_failed ? NULL : error) &&
		   !run.stopped && !(had_failed && error != NULL);
}

/* Take one of the jobs' advisory locks for the session, if it is free. */
static bool
claim(const char *id, LOCKTAG tag)
{
	LockName name = {utf8_from_cstring(SCOPE_LANE),
					 utf8_from_server_cstring(id)};
	Request request;
	Call call;

	call_init(&call, WAITER_DDL, name.scope, &request, true, 0);
	call_add(&call, &name, tag, MODE_EXCLUSIVE);
	return call_run(&call, call_take_all) == OUTCOME_GRANTED;
}

static void
unclaim(LOCKTAG tag)
{
	Hold *hold = holds_find(&tag, MODE_EXCLUSIVE, true);

	if (hold != NULL)
		holds_release(hold);
}

static bool
run_claimed(Job *job, LOCKTAG tag, Instant deadline)
{
	volatile bool done = false;

	duty_set(DUTY_JOB, true);
	PG_TRY();
	{
		done = run_job(job, deadline);
	}
	PG_FINALLY();
	{
		duty_set(DUTY_JOB, false);
		unclaim(tag);
	}
	PG_END_TRY();
	return done;
}

/* Is it time to leave?  DROP DATABASE must not have to wait out a pause. */
static bool
must_leave(Instant deadline)
{
	return time_until(deadline) == 0 || holdup_sample(NULL).on_database;
}

/* False if another worker is pausing.  It will look again, so we free our slot. */
static bool
pause_for(Duration pause, Instant deadline)
{
	LOCKTAG tag = job_lock_tag(&(Job){0});
	Instant until = deadline_after(pause);

	if (am_job_worker && !claim("jobs", tag))
		return false;
	job_commit();
	while (time_until(until) > 0 && !must_leave(deadline))
		proc_sleep(Min(time_until(until), FIRST_PAUSE));
	unclaim(tag);
	return true;
}

/* Nothing tells when old snapshots end, so one worker stays to look. */
static bool
stay_for_snapshots(List *jobs)
{
	ListCell *cell;

	foreach(cell, am_job_worker ? jobs : NIL)
	{
		if (((Job *) lfirst(cell))->finding == OBJECT_BUILT)
			return pause_for(FIRST_PAUSE, NO_DEADLINE);
	}
	return false;
}

/*
 * In a procedure: do jobs until none is due, but those that others are doing.
 * False if it had to leave before that.  "wanted" may be NULL.
 */
bool
jobs_run(JobFilter wanted, Instant deadline)
{
	MemoryContext pass =
		AllocSetContextCreate(CurrentMemoryContext, "dbcoord jobs",
							  ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(pass);
	Duration pause = FIRST_PAUSE;
	bool busy = true;

	while (busy && !must_leave(deadline))
	{
		List *jobs = jobs_find_all();
		bool progressed = false;
		bool gave_way = false;
		ListCell *cell;

		foreach(cell, jobs)
		{
			Job *job = lfirst(cell);

			if (!job_is_due(job, jobs) ||
				(wanted != NULL && !wanted(job, job, NULL)) ||
				must_leave(deadline) ||
				!claim(job->table_name, job_lock_tag(job)))
				continue;
			if (run_claimed(job, job_lock_tag(job), deadline))
				progressed = true;
			else
				gave_way = true;
		}

		if (gave_way && !progressed)
		{
			gave_way = pause_for(pause, deadline);
			pause = Min(pause * 2, LONGEST_PAUSE);
		}
		busy = progressed || gave_way || must_leave(deadline) ||
			   stay_for_snapshots(jobs);
		MemoryContextReset(pass);
	}

	follow_disable_if_idle();
	job_commit();
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(pass);
	return !busy;
}
