/*
 * guard_wait.c
 *	  How a connection waits for a migration guard.
 *
 * It waits in short slices.  Between two it looks whether its client is still
 * there, says whom it waits for, and gives way if the holder waits for it.
 * A slice is well under deadlock_timeout, so the waiter sees such a cycle
 * before the deadlock detector can make the holder its victim.
 *
 * Usually there is no need to give way: the function steps aside (see
 * stepaside.c), and the procedure commits after each slice and has no snapshot.
 */
#include "postgres.h"

#include "executor/spi.h"
#include "miscadmin.h"
#include "tcop/tcopprot.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "core/report.h"
#include "features/guard_wait.h"
#include "server/stepaside.h"
#include "server/wait.h"
#include "state/waitgraph.h"

/* From libpq/libpq.h, which would make the build need Kerberos's headers. */
extern bool pq_check_connection(void);

#define SLICE (100 * MSEC)
#define NOTICE_INTERVAL (5000 * MSEC)

/* What was left of the server's timers when the wait began; 0 if not running.
 */
typedef struct PausedTimers
{
	Duration statement;
	Duration transaction;
} PausedTimers;

/* Setting a timeout to 0 does not stop its timer. */
static Duration
pause_timer(TimeoutId id)
{
	Duration left;

	if (id == MAX_TIMEOUTS || !get_timeout_active(id))
		return 0;
	left = duration_between(GetCurrentTimestamp(), get_timeout_finish_time(id));
	disable_timeout(id, true);
	return Max(left, 1);
}

static void
resume_timer(TimeoutId id, Duration left)
{
	if (left > 0)
		enable_timeout_at(id, GetCurrentTimestamp() + left);
}

/* The guard, or the legacy key that comes with it. */
char *
guard_describe(const LockName *name)
{
	if (utf8_equal(name->scope, utf8_from_cstring(SCOPE_LEGACY)))
		return psprintf("legacy key %.*s", name->id.len, name->id.data);
	return psprintf("migration guard %s", id_quoted(name->id));
}

static void
check_client(void)
{
	if (MyProcPort != NULL && !pq_check_connection())
	{
		ClientConnectionLost = true;
		InterruptPending = true;
	}
	CHECK_FOR_INTERRUPTS();
}

static void
say_who_holds(const Request *request, const LockRef *lock)
{
	ereport(NOTICE,
			errmsg("waiting for %s, %s",
				   guard_describe(&request->steps[request->ngranted].name),
				   describe_blockers(&lock->tag,
									 lockmgr_blockers(&lock->tag, lock->mode,
													  MyProc))),
			errhidecontext(true));
}

/* A build that was waiting for the old transaction's snapshot can go on. */
static void
start_afresh(void)
{
	SPI_commit();
	SPI_start_transaction();
	(void) pause_timer(TRANSACTION_TIMEOUT);
	InvalidateCatalogSnapshot();
}

static Outcome
wait_in_slices(GuardRequest *guard, LockRef *lock, TimestampTz deadline)
{
	Duration slice = Min(SLICE, Max(DeadlockTimeout * MSEC / 4, MSEC));
	TimestampTz next_notice = 0;
	MemoryContext scratch =
		AllocSetContextCreate(CurrentMemoryContext, "dbcoord guard wait",
							  ALLOCSET_DEFAULT_SIZES);

	for (;;)
	{
		MemoryContext context = MemoryContextSwitchTo(scratch);
		TimestampTz now = GetCurrentTimestamp();
		bool must_yield;

		check_client();
		if (now >= next_notice)
		{
			say_who_holds(&guard->request, lock);
			next_notice = now + NOTICE_INTERVAL;
		}
		if (guard->commits)
			start_afresh();
		must_yield =
			waitgraph_leads_here(lockmgr_holders(&lock->tag, lock->mode));
		MemoryContextSwitchTo(context);
		MemoryContextReset(scratch);

		if (must_yield)
			return OUTCOME_YIELDED;
		if (wait_for_lock(lock, Min(deadline, GetCurrentTimestamp() + slice)))
			return OUTCOME_GRANTED;
		if (GetCurrentTimestamp() >= deadline)
			return OUTCOME_TIMEOUT;
	}
}

static Outcome
wait_for_guard(Request *request, LockRef *lock, TimestampTz deadline)
{
	GuardRequest *guard = (GuardRequest *) request;
	Outcome outcome;

	if (!guard->commits)
		guard->obstacle = stepaside_obstacle(guard->fcinfo);
	if (guard->commits || guard->obstacle != NULL)
		return wait_in_slices(guard, lock, deadline);

	stepaside_begin();
	PG_TRY();
	{
		outcome = wait_in_slices(guard, lock, deadline);
	}
	PG_FINALLY();
	{
		stepaside_end();
	}
	PG_END_TRY();
	return outcome;
}

/*
 * Take the guard, with the statement's and the transaction's timers stopped.
 * If it is not had, they run on from where they were.
 */
Outcome
guard_acquire(GuardRequest *guard)
{
	PausedTimers paused = {pause_timer(STATEMENT_TIMEOUT),
						   pause_timer(TRANSACTION_TIMEOUT)};
	volatile Outcome outcome = OUTCOME_ERROR;

	guard->request.guard_wait = wait_for_guard;
	guard->obstacle = NULL;
	PG_TRY();
	{
		outcome = acquire(&guard->request);
	}
	PG_FINALLY();
	{
		if (outcome != OUTCOME_GRANTED)
		{
			resume_timer(STATEMENT_TIMEOUT, paused.statement);
			resume_timer(TRANSACTION_TIMEOUT, paused.transaction);
		}
	}
	PG_END_TRY();

	/*
	 * A build that saw this statement's snapshot waits for our transaction, and
	 * a caller that tries again and again in one transaction would never end
	 * it.
	 */
	if (outcome == OUTCOME_BUSY && !guard->commits &&
		stepaside_obstacle(guard->fcinfo) == NULL)
	{
		stepaside_begin();
		stepaside_end();
	}
	return outcome;
}
