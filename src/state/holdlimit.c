/*
 * holdlimit.c
 *	  Ending a connection that holds a lock for too long.
 *
 * A ticker is set for the earliest deadline, and a release leaves it alone,
 * so most locks cost no system call.  The handler looks at what is still held,
 * and then either terminates the backend or sets the ticker again.
 */
#include "postgres.h"

#include <signal.h>

#include "port/atomics.h"

#include "server/process.h"
#include "server/ticker.h"
#include "state/events.h"
#include "state/holdlimit.h"

/* The handler keeps off the list and the due time while "editing" is set. */
static volatile sig_atomic_t editing;
static dlist_head limited = DLIST_STATIC_INIT(limited);
static volatile Instant due = NO_DEADLINE;

/* The hold that this backend is being terminated for. */
static volatile sig_atomic_t terminating;
static HoldInfo overdue;
static Duration overdue_limit;

static void
check_holds(void)
{
	Instant now = instant_now();
	dlist_iter iter;

	due = NO_DEADLINE;
	dlist_foreach(iter, &limited)
	{
		const HoldLimit *entry = dlist_container(HoldLimit, node, iter.cur);

		if (entry->deadline > now)
			due = Min(due, entry->deadline);
		else if (lockmgr_still_held(entry->lock)) /* not by a stock unlock */
		{
			overdue = *entry->info;
			overdue_limit = entry->limit;
			terminating = true;
			terminate_self();
			return;
		}
	}
	if (due != NO_DEADLINE)
		ticker_set(TICKER_HOLD_LIMIT, due - now);
}

/* Runs in a signal handler. */
static void
handle_tick(void)
{
	if (editing)
		ticker_set(TICKER_HOLD_LIMIT, MSEC);
	else if (!terminating)
		check_holds();
}

/* Does what can fail, so that holdlimit_start cannot. */
void
holdlimit_prepare(void)
{
	ticker_prepare(TICKER_HOLD_LIMIT, handle_tick, "max_hold_ms");
}

static inline void
set_editing(bool value)
{
	pg_compiler_barrier();
	editing = value;
	pg_compiler_barrier();
}

/* The limit counts from now. */
void
holdlimit_start(HoldLimit *entry, const LockRef *lock, const HoldInfo *info,
				Duration limit)
{
	entry->lock = lock;
	entry->info = info;
	entry->limit = limit;
	entry->deadline = deadline_after(limit);

	set_editing(true);
	dlist_push_tail(&limited, &entry->node);
	if (entry->deadline < due)
	{
		due = entry->deadline;
		ticker_set(TICKER_HOLD_LIMIT, limit);
	}
	set_editing(false);
}

void
holdlimit_stop(HoldLimit *entry)
{
	set_editing(true);
	dlist_delete(&entry->node);
	set_editing(false);
	entry->info = NULL;
}

/* Make the message of our termination say why, in the log and to the client. */
void
holdlimit_explain(ErrorData *error)
{
	if (!terminating || error->elevel != FATAL ||
		error->sqlerrcode != ERRCODE_ADMIN_SHUTDOWN)
		return;

	error->message = psprintf(
		"terminating connection because it held lock %s for more than %s",
		label_quoted(&overdue.label), duration_text(overdue_limit));
	error->hint = pstrdup("The limit is max_hold_ms in coord_policy.");
	error->constraint_name = pstrdup("coord_hold_limit");
}

void
holdlimit_at_exit(void)
{
	if (terminating)
		events_record(EVENT_HOLD_LIMIT, &overdue.label, overdue.role,
					  duration_between(overdue.since, GetCurrentTimestamp()),
					  NIL);
}
