/*
 * pace.c
 *	  DDL that does not stall live traffic while it waits for a lock.
 *
 * A request in a table's lock queue holds up all that come after it.  So a
 * statement queues only briefly, is rolled back, and stays out of the queue
 * until the transactions that blocked it have ended.  How long those took tells
 * how patient the next attempt must be to get past transactions like them.
 *
 * Stepping back does not free the tables that the transaction had locked before.
 * It may go on trying all the same, for as long as the watch sees nobody wait
 * for those.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"

#include "pace/attempt.h"
#include "pace/pace.h"
#include "pace/watch.h"
#include "pace/wording.h"
#include "server/timeouts.h"
#include "state/duty.h"
#include "state/waitgraph.h"

#define FIRST_PATIENCE (20 * MSEC)

/* Between tries that are made only for the deadlock check's sake. */
#define DEADLOCK_CHECK_INTERVAL (200 * MSEC)

/*
 * To redo real work, such as a rewrite, stalls the table anew.  That is done
 * once, and then only while little has been thrown away.
 */
#define REAL_WORK (100 * MSEC)
#define MAX_WASTED_WORK (500 * MSEC)

typedef struct Pacer
{
	Call call; /* must be first */
	TransactionWork work;
	void *arg;
	MemoryContext context; /* which outlasts an attempt */
	Duration patience;
	Duration wasted;
	int outlasted; /* how often the blockers have ended, and others came */
	Instant next_notice;
	const char *gave_up; /* why, as a hint */

	/* While it stays out of the queue: */
	bool backing_off;
	LockRef awaited;
	List *blockers;
	bool for_deadlock_check; /* so that patience would not help */
	Instant queued;
	Instant stepped_back;
	Instant next_deadlock_check;
} Pacer;

static int depth;

/* Are the statements that run now part of paced work? */
bool
pace_is_running(void)
{
	return depth > 0;
}

static void
note_obstacle(Pacer *pacer)
{
	const Label *label = &pacer->call.contention.waiter.label;

	call_blocked(&pacer->call,
				 &(LockName){pacer->call.scope,
							 utf8_from_cstring(pstrdup(label->id))},
				 pacer->awaited);
}

/* Only waiting counts against lock_timeout and in the statistics. */
static void
account_for(Pacer *pacer, const Attempt *attempt)
{
	if (attempt_waited(attempt))
	{
		pacer->awaited = attempt->awaited;
		ddl_note_awaited(&pacer->call.contention, &pacer->awaited);
	}
	call_exclude(&pacer->call, attempt->worked);
}

static bool
give_up(Pacer *pacer, const char *hint)
{
	pacer->gave_up = hint;
	note_obstacle(pacer);
	return false;
}

/* The statement stays in the queue, so those behind it count as held up too. */
static bool
run_once(Call *call)
{
	Pacer *pacer = (Pacer *) call;
	Attempt attempt = {pacer->work, pacer->arg};

	call_contend(call);
	attempt.patience = attempt.ceiling = call->timeout;
	contention_attempt(&call->contention);
	watch_set_pacing(PACING_ONLY_TRY);
	(void) attempt_once(&attempt);
	account_for(pacer, &attempt);
	return attempt.done ||
		   give_up(
			   pacer,
			   "This transaction has run too many DDL statements to retry another. Try again, or split it.");
}

/* Those of the blockers that are still in the way in the same transaction. */
List *
still_blocking(List *blockers, const LockRef *lock)
{
	List *remaining = NIL;
	ListCell *now;
	ListCell *then;

	foreach(now, lockmgr_blockers(&lock->tag, lock->mode, my_proc_number()))
	{
		const Blocker *a = lfirst(now);

		foreach(then, blockers)
		{
			const Blocker *b = lfirst(then);

			if (a->number == b->number && a->lxid == b->lxid)
				remaining = lappend(remaining, lfirst(now));
		}
	}
	return remaining;
}

/* Will these stay until we join the queue?  Some go once they see us there. */
static bool
need_deadlock_check(List *blockers)
{
	ListCell *cell;

	foreach(cell, blockers)
	{
		const Blocker *blocker = lfirst(cell);

		if (blocker->cancellable || duty_has(blocker->number, DUTY_JOB))
			return true;
	}
	return waitgraph_from(blockers, NULL, NULL)[my_proc_number()].reached;
}

/*
 * The server sees a deadlock only while all who are in it are queued.  Several
 * may be backing off, so they all go back at the same times by the clock.
 */
static Instant
next_deadlock_check(Instant now)
{
	return now - now % DEADLOCK_CHECK_INTERVAL + DEADLOCK_CHECK_INTERVAL;
}

/* Do these Blockers wait for us?  A guard's waiter among them will give way. */
bool
leads_back_to_us(List *blockers)
{
	const Vertex *graph = waitgraph_from(blockers, NULL, NULL);
	Waiter waiter;

	for (int i = 0; i < proc_count(); i++)
	{
		if (graph[i].reached && waiters_find(i, &waiter) &&
			waiter.kind == WAITER_GUARD)
			return false;
	}
	return graph[my_proc_number()].reached;
}

/* No patience outlasts blockers that took longer than the allowance. */
static Duration
next_patience(Duration patience, Duration blockers_took)
{
	if (blockers_took > watch_allowance())
		return FIRST_PATIENCE;
	return Min(Max(patience * 2, blockers_took * 3 / 2), watch_allowance());
}

/* Nothing tells us when another's transaction ends, so we look now and then. */
static bool
stay_out_of_queue(Pacer *pacer)
{
	Obstacle *obstacle = &pacer->call.obstacle;

	if (watch_forbids_waiting())
		return give_up(pacer, HINT_ALREADY_BLOCKS);

	watch_set_pacing(PACING_BACKING_OFF);
	note_obstacle(pacer);
	obstacle->queue = false;
	obstacle->patience = Min(pace_tick(instant_now() - pacer->stepped_back),
							 time_until(pacer->next_deadlock_check));
	return false;
}

/* A job gives way to us, so it cannot close a cycle. */
static bool
is_deadlocked(List *blockers)
{
	List *staying = NIL;
	ListCell *cell;

	foreach(cell, blockers)
	{
		if (!duty_has(((Blocker *) lfirst(cell))->number, DUTY_JOB))
			staying = lappend(staying, lfirst(cell));
	}
	return leads_back_to_us(staying);
}

static bool
step_back(Pacer *pacer, const Attempt *attempt)
{
	MemoryContext context = MemoryContextSwitchTo(pacer->context);

	list_free_deep(pacer->blockers);
	pacer->blockers = lockmgr_blockers(&pacer->awaited.tag, pacer->awaited.mode,
									   my_proc_number());
	MemoryContextSwitchTo(context);

	if (attempt->deadlock != NULL && is_deadlocked(pacer->blockers))
		ReThrowError(attempt->deadlock);
	if (attempt->worked > REAL_WORK)
	{
		if (pacer->wasted > MAX_WASTED_WORK)
			return give_up(
				pacer,
				"The statement was blocked again after long work on a locked table. Take all of its locks first, with one LOCK TABLE.");
		pacer->wasted += attempt->worked;
	}

	contention_note(&pacer->call.contention, EVENT_DDL_RETRY, pacer->blockers);
	pacer->backing_off = true;
	pacer->for_deadlock_check = attempt->deadlock != NULL;
	pacer->stepped_back = instant_now();
	pacer->queued = pacer->stepped_back - attempt->waited;
	pacer->next_deadlock_check =
		next_deadlock_check(pacer->stepped_back + DEADLOCK_CHECK_INTERVAL / 2);
	return stay_out_of_queue(pacer);
}

/* Is another try worth it?  If so, this sets its patience. */
static bool
may_try_again(Pacer *pacer)
{
	List *remaining = still_blocking(pacer->blockers, &pacer->awaited);
	Instant now = instant_now();

	if (remaining != NIL)
	{
		if (now < pacer->next_deadlock_check)
			return false;
		pacer->next_deadlock_check = next_deadlock_check(now);
		if (!need_deadlock_check(remaining))
			return false;
		pacer->for_deadlock_check = true;
	}
	else
		pacer->outlasted++;

	pacer->patience = pacer->for_deadlock_check
						  ? FIRST_PATIENCE
						  : next_patience(pacer->patience, now - pacer->queued);
	return true;
}

static bool
run_with_retries(Call *call)
{
	Pacer *pacer = (Pacer *) call;
	Attempt attempt = {pacer->work, pacer->arg};
	Stall before = watch_stall();

	call_contend(call);
	if (pacer->backing_off && !may_try_again(pacer))
		return stay_out_of_queue(pacer);

	attempt.ceiling = Min(watch_allowance(), time_until(call->deadline));
	attempt.patience = Min(pacer->patience, attempt.ceiling);
	contention_attempt(&call->contention);
	watch_set_pacing(PACING_RETRYABLE);
	attempt_undoably(&attempt);
	if (!attempt.kept)
		watch_forgive(before);
	account_for(pacer, &attempt);
	return attempt.done || step_back(pacer, &attempt);
}

static Outcome
before_wait(Call *call)
{
	Pacer *pacer = (Pacer *) call;
	List *remaining;

	if (pacer->gave_up != NULL)
		return OUTCOME_TIMEOUT;

	if (time_until(pacer->next_notice) == 0 && time_until(call->deadline) > 0 &&
		(remaining = still_blocking(pacer->blockers, &pacer->awaited)) != NIL)
	{
		ereport(NOTICE,
				errmsg("waiting for %s on %s, %s",
					   GetLockmodeName(DEFAULT_LOCKMETHOD, pacer->awaited.mode),
					   ddl_label_quoted(&call->contention.waiter.label),
					   describe_blockers(&pacer->awaited.tag, remaining)),
				errhidecontext(true));
		pacer->next_notice = deadline_after(NOTICE_INTERVAL);
	}
	return OUTCOME_GRANTED;
}

static const char *
timeout_hint(const Pacer *pacer)
{
	if (pacer->gave_up != NULL)
		return pacer->gave_up;
	if (pacer->outlasted > 1)
		return "Nothing was changed. Its tables were never all free within dbcoord.ddl_max_stall. Raise that, which holds up traffic for longer, or try again at a quieter time.";
	return "Nothing was changed. Try again when the blocker has finished, or raise lock_timeout.";
}

/*
 * Do work that may queue for a table, or raise 55P03.  Unless it is undoable, it
 * gets one attempt and no subtransaction, and must return true.  Its memory
 * context may not outlast this call.
 */
void
pace_run(TransactionWork work, void *arg, bool undoable, Duration timeout)
{
	Pacer pacer = {.work = work,
				   .arg = arg,
				   .context = CurrentMemoryContext,
				   .patience = FIRST_PATIENCE};
	Call *call = &pacer.call;

	call_init(call, WAITER_DDL, utf8_from_cstring(SCOPE_DDL), NULL, false,
			  timeout);
	call->before_wait = before_wait;
	depth++;
	PG_TRY();
	{
		if (call_run(call, undoable ? run_with_retries : run_once) !=
			OUTCOME_GRANTED)
			report_complaint(ERROR, ddl_timeout(&call->contention,
												timeout_hint(&pacer)));
	}
	PG_FINALLY();
	{
		depth--;
		watch_set_pacing(PACING_NONE);
	}
	PG_END_TRY();
	stats_count_acquired(call->scope);
}
