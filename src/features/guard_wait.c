/*
 * guard_wait.c
 *	  How a connection waits for a migration guard.
 *
 * It waits in short slices.  Between two it looks whether its client is still
 * there, says whom it waits for, and gives way if the holder waits for it.
 *
 * Usually nobody can wait for it: it holds no lock, and as for its snapshot,
 * the function steps aside (see stepaside.c) and the procedure has none.  Such
 * a waiter spends its slices in the server's queue.  Any other stays out of the
 * queue and polls, since the deadlock detector would choose its victim by
 * timing, and that can be the holder.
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
#define POLL_INTERVAL (20 * MSEC)
#define NOTICE_INTERVAL (5000 * MSEC)

/* What was left of the server's timers; 0 if they were not running. */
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

/* End the procedure's transaction, and begin one that has no snapshot. */
void
guard_commit(void)
{
	SPI_commit();
	SPI_start_transaction();
	InvalidateCatalogSnapshot();
}

/* Waits for this backend that are no reason to give way. */
static bool
is_passing(int number, const LOCKTAG *tag, void *arg)
{
	const GuardRequest *guard = arg;
	VirtualTransactionId vxid;
	LOCKTAG own_transaction;
	Waiter waiter;

	/* A build saw a snapshot that read the catalogs, and we commit shortly. */
	GET_VXID_FROM_PGPROC(vxid, *MyProc);
	SET_LOCKTAG_VIRTUALTRANSACTION(own_transaction, vxid);
	if (guard->commits && tag_equal(tag, &own_transaction))
		return true;

	/* We wait for the legacy key, and one who waits for our guard gives way. */
	return tag_equal(tag, &guard->steps[0].tag) &&
		   waiters_find(number, &waiter) && waiter.kind == WAITER_GUARD;
}

/* Is the holder of the lock that is in the way waiting for this backend? */
bool
guard_blocks_holder(GuardRequest *guard)
{
	const LockStep *step = &guard->steps[guard->request.ngranted];

	return waitgraph_leads_here_except(lockmgr_holders(&step->tag, step->mode),
									   is_passing, guard);
}

static bool
wait_one_slice(LockRef *lock, bool queued, TimestampTz deadline)
{
	TimestampTz now = GetCurrentTimestamp();

	/* At deadlock_timeout, log_lock_waits would log every slice. */
	Duration slice = Min(SLICE, Max(DeadlockTimeout * MSEC / 2, MSEC));

	if (queued)
		return wait_for_lock(lock, Min(deadline, now + slice));
	wait_briefly(Min(POLL_INTERVAL, duration_between(now, deadline)));
	return try_for_lock(lock);
}

static Outcome
wait_in_slices(GuardRequest *guard, LockRef *lock, TimestampTz deadline)
{
	bool queued = guard->obstacle == NULL &&
				  !waitgraph_may_lead_here(&guard->steps[0].tag);
	TimestampTz next_notice = 0;
	MemoryContext scratch =
		AllocSetContextCreate(CurrentMemoryContext, "dbcoord guard wait",
							  ALLOCSET_DEFAULT_SIZES);
	MemoryContext context = MemoryContextSwitchTo(scratch);
	Outcome outcome;

	for (;;)
	{
		TimestampTz now = GetCurrentTimestamp();

		check_client();
		if (now >= next_notice)
		{
			say_who_holds(&guard->request, lock);
			next_notice = now + NOTICE_INTERVAL;
		}
		if (guard->commits)
		{
			guard_commit();
			(void) pause_timer(TRANSACTION_TIMEOUT);
		}

		if (guard_blocks_holder(guard))
			outcome = OUTCOME_YIELDED;
		else if (wait_one_slice(lock, queued, deadline))
			outcome = OUTCOME_GRANTED;
		else
			outcome = OUTCOME_TIMEOUT;
		if (outcome != OUTCOME_TIMEOUT || GetCurrentTimestamp() >= deadline)
			break;
		MemoryContextReset(scratch);
	}

	MemoryContextSwitchTo(context);
	MemoryContextDelete(scratch);
	return outcome;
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
	 * A build that saw this statement's snapshot waits for our transaction,
	 * which a caller that keeps trying within it would never end.
	 */
	if (outcome == OUTCOME_BUSY && !guard->commits &&
		stepaside_obstacle(guard->fcinfo) == NULL)
	{
		stepaside_begin();
		stepaside_end();
	}
	return outcome;
}
