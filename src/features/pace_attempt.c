/*
 * pace_attempt.c
 *	  One run of a DDL statement, with a bound on its lock waits.
 *
 * lock_timeout would bound each wait but not their sum, and catching its error
 * can swallow a cancel.  Instead an alarm looks in every few milliseconds, adds
 * up the time spent waiting and working, and rings only during a wait.  It also
 * notes the awaited lock, whichever table the statement turned out to need.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/resowner.h"

#include "features/pace_attempt.h"
#include "server/alarm.h"

/* It is the deadlock check that cancels an autovacuum in our way. */
#define DEADLOCK_CHECK_AFTER (10 * MSEC)

static bool running;

/* Is DDL that starts now part of another statement's attempt? */
bool
attempt_is_running(void)
{
	return running;
}

/* The others are held for an instant, and waiting for them is part of work. */
static bool
is_held_by_transactions(const LOCKTAG *tag)
{
	return tag->locktag_type != LOCKTAG_RELATION_EXTEND &&
		   tag->locktag_type != LOCKTAG_PAGE &&
		   tag->locktag_type != LOCKTAG_SPECULATIVE_TOKEN;
}

/* Runs in a signal handler. */
static TimestampTz
look_in(void *arg, TimestampTz now)
{
	Attempt *attempt = arg;
	Duration passed = duration_between(attempt->last_tick, now);
	Duration tick = pace_tick(attempt->waited + attempt->worked);
	Duration left;
	LockRef lock = {0};

	attempt->last_tick = now;
	if (!lockmgr_awaited(MyProc, &lock.tag, &lock.mode) ||
		!is_held_by_transactions(&lock.tag))
	{
		attempt->worked += passed;
		return now + tick;
	}

	attempt->awaited = lock;
	attempt->waited += passed;
	left = Min(Max(attempt->patience, attempt->worked), attempt->ceiling) -
		   attempt->waited;
	return left <= 0 ? ALARM_RING : now + Min(left, tick);
}

/*
 * Run the statement.  False means that it was stopped halfway: the caller must
 * roll back, or raise an error.  It may read the catalogs to word that error,
 * since an interrupt is never taken with a buffer or LWLock locked.
 */
bool
attempt_watched(StatementRunner run, const void *arg, Attempt *attempt)
{
	MemoryContext context = CurrentMemoryContext;
	int deadlock_timeout = DeadlockTimeout;
	volatile bool done = false;
	Alarm alarm;

	attempt->last_tick = GetCurrentTimestamp();
	alarm_start(&alarm, attempt->last_tick + pace_tick(0), look_in, attempt);
	running = true;
	DeadlockTimeout =
		(int) Max(Min(attempt->patience / 2, DEADLOCK_CHECK_AFTER) / MSEC, 1);
	PG_TRY();
	{
		run(arg);
		alarm_stop(&alarm);
		done = true;
	}
	PG_CATCH();
	{
		running = false;
		DeadlockTimeout = deadlock_timeout;
		if (!alarm_catch(&alarm))
			PG_RE_THROW();
		MemoryContextSwitchTo(context);
		FlushErrorState();
	}
	PG_END_TRY();
	running = false;
	DeadlockTimeout = deadlock_timeout;
	return done;
}

static void
run_utility(const void *call)
{
	utility_run(call);
}

/*
 * The same for DDL, with lock_timeout out of the way.  A query must keep that,
 * since it may read or set it.
 */
bool
attempt_once(const UtilityCall *call, Attempt *attempt)
{
	int lock_timeout = LockTimeout;
	volatile bool done = false;

	LockTimeout = 0;
	PG_TRY();
	{
		done = attempt_watched(run_utility, call, attempt);
	}
	PG_FINALLY();
	{
		LockTimeout = lock_timeout;
	}
	PG_END_TRY();
	return done;
}

/*
 * The same in a subtransaction: false means that nothing is left of it.  That
 * includes a deadlock, which the rollback may have ended.
 */
bool
attempt_undoably(const UtilityCall *call, Attempt *attempt)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	UtilityCall copy = *call;
	ErrorData *volatile error = NULL;
	volatile bool done = false;

	/* Running a statement scribbles on it, and so do some hooks. */
	copy.statement = copyObject(call->statement);
	copy.read_only_tree = false;

	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(context);
	PG_TRY();
	{
		if (attempt_once(&copy, attempt))
		{
			ReleaseCurrentSubTransaction();
			done = true;
		}
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
	}
	PG_END_TRY();
	if (!done)
		RollbackAndReleaseCurrentSubTransaction();
	MemoryContextSwitchTo(context);
	CurrentResourceOwner = owner;

	if (error != NULL && (error->sqlerrcode != ERRCODE_T_R_DEADLOCK_DETECTED ||
						  !attempt_waited(attempt)))
		ReThrowError(error);
	attempt->deadlock = error;
	return done;
}
