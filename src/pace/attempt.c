/*
 * attempt.c
 *	  One run of some DDL, with a bound on its lock waits.
 *
 * lock_timeout would bound each wait but not their sum, and catching its error
 * can swallow a cancel.  Instead an alarm looks in every few milliseconds, adds
 * up the time spent waiting and working, and rings only during a wait.  It also
 * notes the awaited lock, whichever table the statement turned out to need.
 */
#include "postgres.h"

#include "pace/attempt.h"
#include "pace/watch.h"
#include "server/alarm.h"
#include "server/holdup.h"
#include "server/process.h"
#include "server/timeouts.h"
#include "state/duty.h"

/* It is the deadlock check that cancels an autovacuum in our way. */
#define DEADLOCK_CHECK_AFTER (10 * MSEC)

/* Twice the default of dbcoord.ddl_max_stall, which bounds a paced request. */
#define JOB_STEPS_BACK_WITHIN (1000 * MSEC)

/*
 * Every statement that writes in a subtransaction leaves an id in the cache,
 * and an overflow slows every snapshot on the server.  Past the first mark we
 * spend ids only on statements that others can block; past the second the rest
 * are the user's.
 */
#define SUBXIDS_FOR_ANY (CACHED_SUBXIDS / 4)
#define SUBXIDS_AT_MOST (CACHED_SUBXIDS * 3 / 4)

bool
attempt_can_be_undone(bool can_be_blocked)
{
	int used = transaction_subxids();

	/* If the user's own savepoints have overflowed it, the harm is done. */
	if (used < SUBXIDS_FOR_ANY)
		return true;
	return used < SUBXIDS_AT_MOST && can_be_blocked;
}

/* Runs in a signal handler. */
static TimestampTz
look_in(void *arg, TimestampTz now)
{
	Attempt *attempt = arg;
	Duration passed = duration_between(attempt->last_tick, now);
	Duration tick = pace_tick(attempt->waited + attempt->worked);
	Duration again = timeouts_disarm_lock();
	Duration left;
	LockRef lock = {0};

	/* The caller applies lock_timeout to all the tries together. */
	tick = Min(tick, again);

	attempt->last_tick = now;
	if (!lockmgr_awaited(my_proc_number(), &lock.tag, &lock.mode) ||
		!lockmgr_lasts_for_transaction(&lock.tag))
	{
		attempt->worked += passed;
		return now + tick;
	}

	timeouts_hasten_deadlock_check(
		Min(attempt->patience / 2, DEADLOCK_CHECK_AFTER));
	attempt->awaited = lock;
	attempt->waited += passed;
	left = Min(Max(attempt->patience, attempt->worked), attempt->ceiling) -
		   attempt->waited;
	return left <= 0 || watch_forbids_waiting() ? ALARM_RING
												: now + Min(left, tick);
}

static void
do_work(void *arg)
{
	Attempt *attempt = arg;

	attempt->kept = attempt->work(attempt->arg);
}

/* A TransactionWork.  Unless the Attempt is then done, see alarm_run. */
bool
attempt_once(void *arg)
{
	Attempt *attempt = arg;

	attempt->last_tick = GetCurrentTimestamp();
	attempt->done = alarm_run(look_in, do_work, attempt);
	return attempt->kept = attempt->done && attempt->kept;
}

static bool
is_no_job(int number)
{
	return !duty_has(number, DUTY_JOB);
}

/*
 * The server refuses a lock at once if its holder is queued for one of ours.  If
 * that is a paced job, it soon steps back.  False if no job has done so: one that
 * is not paced stays until we commit.
 */
static bool
outwait_queued_job(void)
{
	Instant deadline = deadline_after(JOB_STEPS_BACK_WITHIN);
	bool found = false;

	for (; holdup_sample(is_no_job).on_table; found = true)
	{
		if (time_until(deadline) == 0)
			return false;
		proc_sleep(MSEC);
	}
	return found;
}

/*
 * attempt_once in a subtransaction, so that nothing is left of an attempt that
 * is not done.  That includes a deadlock, which the rollback may have ended.
 */
void
attempt_undoably(Attempt *attempt)
{
	ErrorData *error;
	bool is_first = true;

	while ((error = subtransaction_try(attempt_once, attempt)) != NULL)
	{
		if (error->sqlerrcode != ERRCODE_T_R_DEADLOCK_DETECTED)
			ReThrowError(error);
		if (attempt_waited(attempt))
			break;

		/* A job may step back before we look.  A real deadlock comes again. */
		if (!outwait_queued_job() && !is_first)
			ReThrowError(error);
		is_first = false;
	}
	attempt->deadlock = error;
}
