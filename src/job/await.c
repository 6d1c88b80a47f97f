/*
 * await.c
 *	  Waiting for jobs, and telling how far they are.
 *
 * A waiter takes no part in the work, so a cancel ends only the wait.  It starts a
 * worker whenever a job is due and nobody does it.  The server cannot see this
 * wait, so the waiter itself follows the job's blockers, and stops if they lead
 * back to it.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "utils/inval.h"
#include "utils/snapmgr.h"

#include "base/args.h"
#include "base/compat.h"
#include "core/call.h"
#include "core/report.h"
#include "job/await.h"
#include "job/failure.h"
#include "job/job.h"
#include "job/worker.h"
#include "pace/attempt.h"
#include "pace/pace.h"
#include "server/activity.h"
#include "server/process.h"
#include "server/rowlock.h"
#include "server/timeouts.h"
#include "state/waitgraph.h"

/* A worker that was started by a job's transaction needs a moment to claim it. */
#define START_AFTER (100 * MSEC)
#define START_EVERY (1000 * MSEC)
#define SLOT_PATIENCE (5000 * MSEC)

typedef struct Await
{
	Call call; /* must be first */
	JobFilter wanted;
	void *arg;
	bool commits; /* it is a procedure, and can do jobs itself */
	Instant began;
	Instant next_start;
	Instant next_notice;
	Instant last_served; /* when there was last a worker, or a slot for one */
	const char *gave_up; /* why, as a sentence */
} Await;

const char *const job_state_names[JOB_STATES] = {"pending", "running", "failed",
												 "paused"};

/* Is it built, but of no use yet?  That lasts while any older writer does. */
static bool
waits_for_writer(const Job *job)
{
	return job->finding == OBJECT_BUILT &&
		   !index_serves_new_queries(job->found);
}

static bool
waits_for_us(const Job *job)
{
	return waits_for_writer(job) &&
		   GetLatestSnapshot()->xmin == GetTopTransactionIdIfAny();
}

/* The lock whose holder has to get on, for this job to. */
static LockRef
job_obstacle(const Job *job)
{
	if (waits_for_writer(job))
		return end_of_transaction(GetLatestSnapshot()->xmin);
	if (job->users.others)
		return job->users.end_of_other;
	return (LockRef){job_lock_tag(job), MODE_EXCLUSIVE, true};
}

static List *
obstacle_holders(const Job *job)
{
	LockRef lock = job_obstacle(job);

	return lockmgr_holders(&lock.tag, lock.mode);
}

static bool
is_running(const Job *job)
{
	LOCKTAG tag = job_lock_tag(job);

	return job->pid != 0 && (job_is_in_transaction(job) ||
							 lockmgr_holds(proc_number_of(job->pid), job->pid,
										   &tag, LOCKBIT_ON(MODE_EXCLUSIVE)));
}

JobStatus
job_status(const Job *job, List *jobs)
{
	JobStatus status = {JOB_PENDING, 0, "waiting to start", -1};
	Activity activity;

	if (job->error != NULL)
		return (JobStatus){job_is_paused(job) ? JOB_PAUSED : JOB_FAILED, 0,
						   NULL, -1};

	if (job->finding == OBJECT_BUILT)
	{
		status.phase = "waiting for old snapshots";
		status.blockers = waits_for_writer(job) ? obstacle_holders(job) : NIL;
	}
	else if (job->kind != NULL &&
			 activity_of(proc_leader_of(job->pid), &activity) &&
			 is_running(job))
	{
		status.state = JOB_RUNNING;
		status.pid = job->pid;
		status.blockers = waitgraph_blockers(proc_number_of(activity.pid));
		status.phase =
			job_is_in_transaction(job) ? "working ahead" : job->kind->phase;
		if (status.blockers != NIL)
			status.phase = "waiting for other transactions";
		else if (activity.indexed_table == job->relid)
		{
			status.phase = activity.is_building ? "building" : "checking rows";
			if (activity.total > 0)
				status.progress = Min(100.0 * (double) activity.done /
										  (double) activity.total,
									  100);
		}
	}
	else if (job_leader(job, jobs) != job)
		status.phase = "waiting for another job";
	else if (job->users.others)
	{
		status.phase = "waiting for other transactions";
		status.blockers = obstacle_holders(job);
	}
	return status;
}

/* The job to wait for, for this one's sake.  NULL if that would be in vain. */
static const Job *
worth_waiting_for(const Await *await, const Job *job, List *jobs)
{
	const Job *leader = job_leader(job, jobs);

	if (job->kind == NULL || job_is_in_transaction(job) ||
		!await->wanted(job, leader, await->arg))
		return NULL;
	return job_is_due(leader, jobs) || waits_for_writer(leader) ? leader : NULL;
}

static void
say_how_far(const Job *job, List *jobs)
{
	JobStatus status = job_status(job, jobs);
	const Blocker *blocker =
		status.blockers != NIL ? linitial(status.blockers) : NULL;
	LOCKTAG tag = {0};

	ereport(NOTICE,
			errmsg("waiting for %s: %s%s%s", job_quoted(job),
				   status.phase != NULL ? status.phase : "clearing up",
				   status.progress >= 0
					   ? psprintf(", %.0f%% done", status.progress)
					   : "",
				   blocker != NULL
					   ? psprintf(", for a lock that is %s",
								  describe_blockers(&tag, status.blockers))
					   : ""),
			errhidecontext(true));
}

static bool
is_callers(const Job *job, const Job *leader, void *arg)
{
	return get_rel_name(job->relid) != NULL &&
		   owns_table(job->relid, GetUserId());
}

/* Nobody is doing the job. */
static void
find_runner(Await *await)
{
	if (time_until(await->next_start) > 0)
		return;
	await->next_start = deadline_after(START_EVERY);

	if (worker_start(0, DSM_HANDLE_INVALID, NULL))
		await->last_served = instant_now();
	else if (await->commits)
	{
		call_contend(&await->call);
		waiters_leave(NULL);
		(void) jobs_run(is_callers, await->call.deadline);
	}
	else if (instant_now() - await->last_served > SLOT_PATIENCE)
		await->gave_up = "No slot of max_worker_processes is free.";
}

/* The call is to sleep outside the queue, and then look at this job again. */
static void
blocked_by_job(Call *call, const Job *job, Duration patience)
{
	call_blocked(call,
				 &(LockName){call->scope,
							 utf8_from_server_cstring(job->table_name)},
				 job_obstacle(job));
	call->obstacle.queue = false;
	call->obstacle.patience = patience;
}

static bool
are_jobs_done(Call *call)
{
	Await *await = (Await *) call;
	Instant looked = instant_now();
	const Job *awaited = NULL;
	const Job *held_up = NULL;
	List *holders = NIL;
	List *jobs;
	ListCell *cell;

	AcceptInvalidationMessages();
	jobs = jobs_find_all();
	foreach(cell, jobs)
	{
		const Job *job = worth_waiting_for(await, lfirst(cell), jobs);

		/* This job's index serves from our commit on; others wait for it. */
		if (job != NULL && waits_for_us(job))
			held_up = job != lfirst(cell) ? job : held_up;
		else if (job != NULL && (job->users.self || job->users.others))
			held_up = job;
		else if (job != NULL &&
				 ((holders = obstacle_holders(job)) != NIL || awaited == NULL))
			awaited = job;
		if (holders != NIL)
			break;
	}
	if (awaited == NULL && (awaited = held_up) == NULL)
		return true;
	if (awaited == held_up)
		holders = obstacle_holders(awaited);

	if (holders != NIL)
		await->last_served = looked;
	if (waits_for_us(awaited) || awaited->users.self ||
		leads_back_to_us(holders))
		await->gave_up = psprintf(
			"The job of %s is waiting for this connection, or for one that waits for it.",
			job_quoted(awaited));
	if (time_until(await->next_notice) == 0)
	{
		say_how_far(awaited, jobs);
		await->next_notice = deadline_after(NOTICE_INTERVAL);
	}

	blocked_by_job(call, awaited,
				   Max(pace_tick(looked - await->began),
					   4 * (instant_now() - looked)));
	if (holders == NIL)
		find_runner(await);

	/* This attempt's memory is about to go. */
	if (await->gave_up != NULL)
		await->gave_up =
			MemoryContextStrdup(CurTransactionContext, await->gave_up);
	return await->gave_up != NULL;
}

/* A snapshot would be in the way of the very builds that are waited for. */
static Outcome
commit_before_wait(Call *call)
{
	job_commit();
	return OUTCOME_GRANTED;
}

/* Only its own timeout limits the wait, as with a guard. */
static Outcome
run_wait(Await *await, bool (*attempt)(Call *), Duration timeout)
{
	PausedTimeouts paused = timeouts_pause();
	volatile Outcome outcome = OUTCOME_ERROR;

	call_init(&await->call, WAITER_DDL, utf8_from_cstring(SCOPE_LANE), NULL,
			  true, timeout);
	if (await->commits)
	{
		await->call.before_wait = commit_before_wait;
		paused.transaction = 0; /* that transaction ends here */
	}
	await->began = await->last_served = instant_now();
	await->next_start = await->commits ? 0 : deadline_after(START_AFTER);
	await->next_notice = deadline_after(START_EVERY);

	PG_TRY();
	{
		outcome = call_run(&await->call, attempt);
	}
	PG_FINALLY();
	{
		timeouts_resume(paused);
		if (outcome != OUTCOME_GRANTED)
			worker_add();
	}
	PG_END_TRY();
	return outcome;
}

/*
 * Wait until each of the wanted jobs is done, has failed, or stands back for one
 * that will not be done.  If it cannot wait that long, this returns why.
 */
const char *
jobs_await(JobFilter wanted, void *arg)
{
	Await await = {.wanted = wanted, .arg = arg};

	(void) run_wait(&await, are_jobs_done, FOREVER);
	return await.gave_up;
}

static bool
is_any(const Job *job, const Job *leader, void *arg)
{
	return true;
}

/* A worker that is clearing up after a failed job may have its row for a moment. */
static bool
retry_failed_jobs(Call *call)
{
	Relation store = job_store_open(AccessShareLock);
	const Job *busy = NULL;
	ListCell *cell;

	if (store == NULL)
		return true;
	PushActiveSnapshot(GetTransactionSnapshot());
	foreach(cell, jobs_find_all())
	{
		Job retried = *(Job *) lfirst(cell);

		if (retried.error == NULL || retried.kind == NULL ||
			!is_callers(&retried, NULL, NULL))
			continue;
		retried.error = retried.error_code = NULL;
		retried.interruptions = 0;
		if (job_update(store, &retried,
					   JOB_FAILURE | COLUMN_BIT(JOB_INTERRUPTIONS), false))
			job_forget_error(lfirst(cell));
		else
			busy = lfirst(cell);
	}
	PopActiveSnapshot();
	table_close(store, AccessShareLock);

	if (busy != NULL)
		blocked_by_job(call, busy, START_AFTER);
	return busy == NULL;
}

PG_FUNCTION_INFO_V1(dbcoord_ddl_finish);
Datum
dbcoord_ddl_finish(PG_FUNCTION_ARGS)
{
	Await await = {.wanted = is_any, .commits = true};
	Duration timeout = arg_timeout(fcinfo, 0, FOREVER);
	Instant deadline = deadline_after(timeout);
	Outcome outcome;
	ListCell *cell;

	check_can_lock("the jobs");
	PreventCommandIfReadOnly("coord_ddl_finish()");
	job_store_require();
	procedure_begin(
		fcinfo, "coord_ddl_finish",
		"Commit the migration first, and call it with autocommit on.");

	outcome = run_wait(&await, retry_failed_jobs, timeout);
	if (outcome == OUTCOME_GRANTED)
	{
		job_commit();
		outcome = run_wait(&await, are_jobs_done,
						   timeout == 0 ? 0 : Max(time_until(deadline), 1));
	}
	if (outcome != OUTCOME_GRANTED)
		report_refusal(
			&await.call.contention, outcome,
			(Refusal){"finish", "the jobs", timeout, "The job",
					  "The jobs go on. See coord_ddl_jobs, and try again.",
					  "coord_ddl_timeout"});
	if (await.gave_up != NULL)
		ereport(WARNING, errcode(ERRCODE_WARNING),
				errmsg("stopped waiting for the jobs, which go on"),
				errdetail_internal("%s", await.gave_up));

	foreach(cell, jobs_find_all())
	{
		const Job *job = lfirst(cell);

		if (job->error != NULL && is_callers(job, NULL, NULL))
			job_report_failure(ERROR, job);
	}
	procedure_end();
	PG_RETURN_VOID();
}
