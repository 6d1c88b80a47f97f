/*
 * wait.c
 *	  How a connection waits for a migration guard.
 *
 * Waiters stand in a line, and only the first may take the guard.  The others
 * sleep.  Each says whom it waits for, and gives way if the holder waits for it.
 * The first looks out for that on behalf of all, and wakes whom it may concern.
 *
 * Usually nobody can wait for a waiter: it holds no lock, and as for its
 * snapshot, the function steps aside (see stepaside.c) and the procedure has
 * none.  Such a waiter joins the server's queue when it is first, which is fair
 * to it beside stock callers.  Any other stays out, since the deadlock detector
 * would choose its victim by timing, and that can be the holder.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "core/report.h"
#include "guard/wait.h"
#include "server/activity.h"
#include "server/stepaside.h"
#include "server/timeouts.h"
#include "server/transaction.h"
#include "state/config.h"
#include "state/waitgraph.h"

#define FIRST_LOOKS_EVERY (50 * MSEC)
#define NOTICE_INTERVAL (5000 * MSEC)

/* How long another may wait for us before we take it for the holder's tool. */
#define SUSPICIOUS_WAIT (500 * MSEC)

/* The guard, or the legacy key that comes with it. */
char *
guard_describe(const LockName *name)
{
	if (utf8_equal(name->scope, utf8_from_cstring(SCOPE_LEGACY)))
		return psprintf("legacy key %.*s", name->id.len, name->id.data);
	return psprintf("migration guard %s", id_quoted(name->id));
}

/* The request that is not yet granted. */
static Request *
pending(GuardCall *guard)
{
	return &guard->requests[guard->call.ngranted];
}

static List *
holders(GuardCall *guard)
{
	return lockmgr_holders(&pending(guard)->tag, MODE_EXCLUSIVE);
}

/* Waits for this backend that are no reason to give way. */
static bool
is_passing(int number, const LOCKTAG *tag, void *arg)
{
	const GuardCall *guard = arg;
	LOCKTAG own_transaction = lockmgr_my_virtual_transaction();
	Waiter waiter;

	/* A build saw a snapshot that read the catalogs, and we commit shortly. */
	if (guard->commits && tag_equal(tag, &own_transaction))
		return true;

	/* We wait for the legacy key, and one who waits for our guard gives way. */
	return tag_equal(tag, &guard->requests[0].tag) &&
		   waiters_find(number, &waiter) && waiter.kind == WAITER_GUARD;
}

/* The first has a waiter that is in another's way look for itself. */
static void
wake_if_in_line(GuardCall *guard, int number)
{
	Waiter waiter;

	if (number != my_proc_number() && waiters_find(number, &waiter) &&
		waiter.line == pending(guard)->line)
		waiters_wake(number);
}

/* Is the holder of the lock that is in the way waiting for this backend? */
bool
guard_blocks_holder(GuardCall *guard)
{
	const Vertex *graph = waitgraph_from(holders(guard), is_passing, guard);
	bool first = line_is_my_turn(pending(guard)->line);

	for (int number = 0; first && number < MaxBackends; number++)
	{
		if (graph[number].as_met != NULL)
			wake_if_in_line(guard, number);
	}
	return graph[my_proc_number()].reached;
}

/* For our snapshot, tables or rows.  Advisory locks are there to be waited for. */
static bool
is_awaited(GuardCall *guard, bool first)
{
	bool awaited = false;

	for (int number = 0; number < MaxBackends; number++)
	{
		LOCKTAG tag;
		LOCKMODE mode;
		ListCell *cell;

		if (number == my_proc_number() ||
			!waitgraph_awaited(number, &tag, &mode) ||
			tag.locktag_type == LOCKTAG_ADVISORY)
			continue;
		awaited |= lockmgr_held_against(&tag, mode) &&
				   !is_passing(number, &tag, guard);
		foreach(cell, first ? lockmgr_holders(&tag, mode) : NIL)
			wake_if_in_line(guard, ((Blocker *) lfirst(cell))->number);
	}
	return awaited;
}

static bool
holder_is_idle(GuardCall *guard)
{
	Activity holder;
	ListCell *cell;

	foreach(cell, holders(guard))
	{
		if (activity_of(((Blocker *) lfirst(cell))->pid, &holder) &&
			holder.state != STATE_RUNNING)
			return true;
	}
	return false;
}

/*
 * An idle holder may be migrating on another connection, as dbcoord-run's
 * command does.  Nothing says which, so any that goes on waiting for us counts.
 */
static bool
blocks_holders_tool(GuardCall *guard, bool first)
{
	if (!is_awaited(guard, first) || guard->harmless)
	{
		guard->awaited_since = 0;
		return false;
	}
	if (guard->awaited_since == 0)
		guard->awaited_since = instant_now();
	return instant_now() - guard->awaited_since >= SUSPICIOUS_WAIT &&
		   holder_is_idle(guard);
}

static bool
holds_more_than_guard(const GuardCall *guard)
{
	ListCell *cell;

	foreach(cell, lockmgr_my_locks())
	{
		if (!tag_equal(&((HeldLock *) lfirst(cell))->tag,
					   &guard->requests[0].tag))
			return true;
	}
	return false;
}

static const char *
why_not_aside(const GuardCall *guard)
{
	return config_step_aside ? stepaside_why_not(guard->fcinfo)
							 : "dbcoord.step_aside is off";
}

static void
begin_waiting(GuardCall *guard)
{
	guard->waiting = true;
	guard->why_not_aside = guard->commits ? NULL : why_not_aside(guard);
	guard->harmless =
		guard->why_not_aside == NULL && !holds_more_than_guard(guard);
	guard->aside = guard->why_not_aside == NULL && !guard->commits;
	if (guard->aside)
		stepaside_begin();
}

static void
say_who_holds(GuardCall *guard)
{
	const Request *request = pending(guard);

	ereport(NOTICE,
			errmsg("waiting for %s, %s", guard_describe(&request->name),
				   describe_obstacle(&guard->call.contention)),
			errhidecontext(true));
	guard->next_notice = deadline_after(NOTICE_INTERVAL);
}

static Outcome
before_wait(Call *call)
{
	GuardCall *guard = (GuardCall *) call;
	bool first = line_is_my_turn(call->line);
	Obstacle *obstacle = &call->obstacle;

	if (!guard->waiting)
		begin_waiting(guard);
	if (time_until(guard->next_notice) == 0)
		say_who_holds(guard);
	if (guard_blocks_holder(guard) || blocks_holders_tool(guard, first))
		return OUTCOME_YIELDED;

	obstacle->queue = first && guard->harmless;
	if (first || guard->awaited_since != 0)
		obstacle->patience = FIRST_LOOKS_EVERY;
	else
		obstacle->patience = time_until(guard->next_notice);

	/* At deadlock_timeout, log_lock_waits would log each of these waits. */
	if (obstacle->queue)
		obstacle->patience =
			Min(obstacle->patience, Max(timeouts_deadlock_check() / 2, MSEC));

	if (guard->commits)
	{
		procedure_commit();
		timeouts_stop_transaction();
	}
	return OUTCOME_GRANTED;
}

/* A caller that has the key already, perhaps as a stock lock, skips the line. */
static bool
attempt_guard(Call *call)
{
	while (call->ngranted < call->nrequests)
	{
		Request *request = pending((GuardCall *) call);

		call->line = request->line = line_for(&request->tag);
		if (!line_is_my_turn(call->line) &&
			lockmgr_held_modes(&request->tag) == 0)
		{
			call_blocked(call, &request->name,
						 (LockRef){request->tag, request->mode, call->session});
			return false;
		}
		if (!call_take_next(call))
			return false;
	}
	return true;
}

/*
 * Take the guard, with the statement's and the transaction's timers stopped.
 * If it is not had, they run on from where they were.
 */
Outcome
guard_acquire(GuardCall *guard)
{
	PausedTimeouts paused = timeouts_pause();
	volatile Outcome outcome = OUTCOME_ERROR;

	guard->call.before_wait = before_wait;
	PG_TRY();
	{
		outcome = call_run(&guard->call, attempt_guard);
	}
	PG_FINALLY();
	{
		if (guard->aside)
			stepaside_end();
		if (outcome != OUTCOME_GRANTED)
			timeouts_resume(paused);
	}
	PG_END_TRY();

	/*
	 * A build that saw this statement's snapshot waits for our transaction,
	 * which a caller that keeps trying within it would never end.
	 */
	if (outcome == OUTCOME_BUSY && !guard->commits &&
		why_not_aside(guard) == NULL)
	{
		stepaside_begin();
		stepaside_end();
	}
	return outcome;
}
