/*
 * holdlimit.c
 *	  Ending a connection that holds a lock for too long.
 *
 * The server's timeouts will not do, as any top-level ERROR cancels them all,
 * while the lock stays.  A POSIX timer on a signal of our own runs whether the
 * backend is busy, idle or in an aborted transaction.
 *
 * The timer is set for the earliest deadline, and a release leaves it alone,
 * so most locks cost no system call.  The handler looks at what is still held,
 * and then either terminates the backend or sets the timer again.
 */
#include "postgres.h"

#include <signal.h>
#include <time.h>

#include "miscadmin.h"
#include "storage/ipc.h"

#include "state/events.h"
#include "state/holdlimit.h"

static timer_t timer;
static bool have_timer;

/* The handler keeps off the list and the alarm time while "editing" is set. */
static volatile sig_atomic_t editing;
static dlist_head watched = DLIST_STATIC_INIT(watched);
static volatile TimestampTz alarm_time = NO_DEADLINE;

/* The hold that this backend is being terminated for. */
static volatile sig_atomic_t terminating;
static Posting overdue;
static Duration overdue_limit;

static void
set_timer(Duration delay)
{
	struct itimerspec spec = {0};

	delay = Max(delay, 1); /* zero would disarm it */
	spec.it_value.tv_sec = delay / USECS_PER_SEC;
	spec.it_value.tv_nsec = delay % USECS_PER_SEC * 1000;
	timer_settime(timer, 0, &spec, NULL);
}

static void
check_holds(void)
{
	TimestampTz now = GetCurrentTimestamp();
	dlist_iter iter;

	alarm_time = NO_DEADLINE;
	dlist_foreach(iter, &watched)
	{
		const HoldLimit *watch = dlist_container(HoldLimit, node, iter.cur);
		TimestampTz deadline = watch->posting->since + watch->limit;

		if (deadline > now)
			alarm_time = Min(alarm_time, deadline);
		else if (lockmgr_still_held(watch->lock)) /* not by a stock unlock */
		{
			overdue = *watch->posting;
			overdue_limit = watch->limit;
			terminating = true;
			kill(MyProcPid, SIGTERM);
			return;
		}
	}
	if (alarm_time != NO_DEADLINE)
		set_timer(alarm_time - now);
}

static void
handle_timer(int signo)
{
	int saved_errno = errno;

	if (editing)
		set_timer(MSEC);
	else if (!terminating && !proc_exit_inprogress)
		check_holds();
	errno = saved_errno;
}

/* The server uses no real-time signal, but another extension might. */
static int
claim_signal(void)
{
	struct sigaction action = {.sa_handler = handle_timer,
							   .sa_flags = SA_RESTART};

	sigemptyset(&action.sa_mask);
	for (int signo = SIGRTMIN; signo <= SIGRTMAX; signo++)
	{
		struct sigaction old;

		if (sigaction(signo, NULL, &old) == 0 &&
			(old.sa_handler == SIG_DFL || old.sa_handler == handle_timer) &&
			sigaction(signo, &action, NULL) == 0)
			return signo;
	}
	return -1;
}

/* Does what can fail, so that holdlimit_watch cannot. */
void
holdlimit_prepare(void)
{
	struct sigevent event = {.sigev_notify = SIGEV_SIGNAL};

	if (have_timer)
		return;

	event.sigev_signo = claim_signal();
	if (timer_create(CLOCK_MONOTONIC, &event, &timer) != 0)
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_RESOURCES),
				errmsg("could not create a timer for max_hold_ms: %m"));
	have_timer = true;
}

static inline void
set_editing(bool value)
{
	pg_compiler_barrier();
	editing = value;
	pg_compiler_barrier();
}

/* The limit counts from the posting's "since". */
void
holdlimit_watch(HoldLimit *watch, const LockRef *lock, const Posting *posting,
				Duration limit)
{
	TimestampTz deadline = posting->since + limit;

	watch->lock = lock;
	watch->posting = posting;
	watch->limit = limit;

	set_editing(true);
	dlist_push_tail(&watched, &watch->node);
	if (deadline < alarm_time)
	{
		alarm_time = deadline;
		set_timer(deadline - GetCurrentTimestamp());
	}
	set_editing(false);
}

void
holdlimit_unwatch(HoldLimit *watch)
{
	set_editing(true);
	dlist_delete(&watch->node);
	set_editing(false);
	watch->posting = NULL;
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
