/*
 * contention.c
 *	  The bookkeeping of one call that could not go ahead at once.
 *
 * Locks, guards, leases and paced DDL are stopped by different things, but all
 * appear in the views and statistics through here.  A call begins its contention,
 * says what blocks it and whether it waits for that, as often as it needs to,
 * and ends it exactly once, with contention_end or contention_catch.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "core/contention.h"
#include "state/hotlocks.h"

void
contention_begin(Contention *contention, WaiterKind kind, Utf8 scope,
				 TimestampTz started)
{
	memset(contention, 0, sizeof(Contention));
	contention->started = started;
	contention->waiter.kind = kind;
	contention->waiter.number = my_proc_number();
	contention->waiter.pid = MyProcPid;
	contention->waiter.database = MyDatabaseId;
	contention->waiter.role = GetOuterUserId();
	memcpy(contention->waiter.call_scope, scope.data, scope.len);
}

static void
finish_lock(Contention *contention, TimestampTz now)
{
	Waiter *waiter = &contention->waiter;

	if (waiter->since != 0)
		hotlocks_count(&waiter->tag, &waiter->label,
					   duration_between(waiter->since, now));
	waiter->since = 0;
}

/* Name the lock that is in the way now. */
void
contention_blocked(Contention *contention, const LockRef *lock,
				   const LockName *name)
{
	Waiter *waiter = &contention->waiter;

	if (waiter->since != 0 && !tag_equal(&waiter->tag, &lock->tag))
		finish_lock(contention, GetCurrentTimestamp());
	waiter->tag = lock->tag;
	waiter->mode = lock->mode;
	waiter->session = lock->session;
	label_set(&waiter->label, name);
}

/* Become a waiter for that lock; false if there are too many. */
bool
contention_wait(Contention *contention, int max_waiters)
{
	Waiter *waiter = &contention->waiter;
	TimestampTz since = waiter->since;

	if (since == 0)
		waiter->since =
			contention->waited ? GetCurrentTimestamp() : contention->started;
	contention->admission = waiters_enter(waiter, max_waiters);
	if (contention->admission != ADMITTED)
	{
		waiter->since = since;
		return false;
	}
	contention->waited = true;
	return true;
}

/* Paced DDL is about to run: it is a waiter whenever the server queues it. */
void
contention_attempt(const Contention *contention)
{
	Waiter waiter = contention->waiter;

	waiter.kind = WAITER_DDL_ATTEMPT;
	if (!contention->waited)
	{
		waiter.since = contention->started;
		strlcpy(waiter.label.scope, waiter.call_scope,
				sizeof(waiter.label.scope));
	}
	(void) waiters_enter(&waiter, -1);
}

/* Take time that was spent working out of the wait. */
void
contention_exclude(Contention *contention, Duration worked)
{
	contention->started += worked;
	if (contention->waiter.since != 0)
		contention->waiter.since += worked;
}

void
contention_note(Contention *contention, EventKind kind, List *blockers)
{
	events_record(kind, &contention->waiter.label, contention->waiter.role,
				  duration_between(contention->started, GetCurrentTimestamp()),
				  blockers);
}

static EventKind
event_for(Outcome outcome)
{
	switch (outcome)
	{
		case OUTCOME_TIMEOUT:
			return EVENT_TIMEOUT;
		case OUTCOME_REJECTED:
			return EVENT_REJECTION;
		case OUTCOME_DEADLOCK:
			return EVENT_DEADLOCK;
		case OUTCOME_YIELDED:
			return EVENT_GUARD_YIELD;
		default:
			return EVENT_NONE;
	}
}

/* What can raise an error comes last, when nothing is left behind. */
void
contention_end(Contention *contention, Outcome outcome)
{
	const Waiter *waiter = &contention->waiter;
	Utf8 scope = utf8_from_cstring(waiter->call_scope);
	TimestampTz now = GetCurrentTimestamp();

	waiters_leave(NULL);
	contention->duration = duration_between(contention->started, now);
	finish_lock(contention, now);

	if (contention->waited)
		stats_count_wait(scope, contention->duration);
	else if (outcome == OUTCOME_GRANTED || outcome == OUTCOME_ERROR)
		return;
	stats_count_outcome(scope, outcome);

	if (event_for(outcome) != EVENT_NONE)
	{
		if (waiter->mode != NoLock)
			contention->blockers = waiter_blockers(waiter);
		contention_note(contention, event_for(outcome), contention->blockers);
	}
}

/* End the contention in PG_CATCH.  Switch out of ErrorContext first. */
void
contention_catch(Contention *contention)
{
	contention_end(contention, geterrcode() == ERRCODE_T_R_DEADLOCK_DETECTED
								   ? OUTCOME_DEADLOCK
								   : OUTCOME_ERROR);
}

/* A FATAL error runs no PG_CATCH. */
void
contention_at_exit(void)
{
	Waiter was;

	if (waiters_leave(&was) && was.kind != WAITER_DDL_ATTEMPT)
	{
		Utf8 scope = utf8_from_cstring(was.call_scope);

		stats_count_wait(scope,
						 duration_between(was.since, GetCurrentTimestamp()));
		stats_count_outcome(scope, OUTCOME_ERROR);
	}
}
