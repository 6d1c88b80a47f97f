/*
 * alarm.c
 *	  Interrupting our own lock wait without swallowing a cancel.
 *
 * The only way out of a lock wait is the error that QueryCancelPending raises.
 * An alarm sets that flag, and takes the error for its own only if no cancel
 * has come meanwhile; see cancel.c.
 *
 * Every alarm_start is paired with alarm_stop or, in PG_CATCH, alarm_catch.
 * Alarms nest, and share one timer, which is off while their list changes.  To
 * an inner alarm, the ring of an outer one is a cancel like any other.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "utils/timeout.h"

#include "server/alarm.h"
#include "server/cancel.h"

/* The user's code can catch a ring and wait again, so checks go on after it. */
#define CHECK_AFTER_RING (10 * MSEC)

static TimeoutId timer = MAX_TIMEOUTS;
static Alarm *volatile current;

static void
set_timer(void)
{
	TimestampTz due = NO_DEADLINE;

	for (const Alarm *alarm = current; alarm != NULL; alarm = alarm->outer)
		due = Min(due, alarm->due);

	pg_compiler_barrier();
	if (due != NO_DEADLINE)
		enable_timeout_at(timer, due);
}

static void
note_if_raised(Alarm *alarm)
{
	if (alarm->rang && !QueryCancelPending)
		alarm->raised = true;
}

static void
ring(Alarm *alarm)
{
	for (Alarm *inner = current; inner != alarm; inner = inner->outer)
		inner->cancels_before--;

	alarm->rang = true;
	QueryCancelPending = true;
	InterruptPending = true;
	SetLatch(MyLatch);
}

static void
handle_timer(void)
{
	TimestampTz now = GetCurrentTimestamp();

	/* A FATAL error leaves us running while the backend is taken apart. */
	if (proc_exit_inprogress)
		return;

	for (Alarm *alarm = current; alarm != NULL; alarm = alarm->outer)
	{
		if (alarm->due > now)
			continue;

		note_if_raised(alarm);
		alarm->due =
			alarm->check != NULL ? alarm->check(alarm->arg, now) : ALARM_RING;
		if (alarm->due == ALARM_RING)
		{
			ring(alarm);
			alarm->due =
				alarm->check != NULL ? now + CHECK_AFTER_RING : NO_DEADLINE;
		}
	}
	set_timer();
}

void
alarm_start(Alarm *alarm, TimestampTz due, AlarmCheck check, void *arg)
{
	/* Not in _PG_init: a new backend forgets the postmaster's timeouts. */
	if (timer == MAX_TIMEOUTS)
		timer = RegisterTimeout(USER_TIMEOUT, handle_timer);

	if (current != NULL)
		disable_timeout(timer, false);
	cancels_start_counting();

	alarm->check = check;
	alarm->arg = arg;
	alarm->outer = current;
	alarm->due = due;
	alarm->rang = alarm->raised = false;
	alarm->cancels_before = cancels_counted();

	/* A cancel that arrived before we began to count is as real as any. */
	if (QueryCancelPending)
		alarm->cancels_before--;

	current = alarm;
	set_timer();
}

/* Returns whether a ring has raised an error, which someone must have caught. */
bool
alarm_stop(Alarm *alarm)
{
	Assert(current == alarm);
	disable_timeout(timer, false);
	note_if_raised(alarm);

	/* The ring may have come too late for the wait. */
	if (alarm->rang)
		cancel_clear(alarm->cancels_before);

	current = alarm->outer;
	set_timer();
	return alarm->raised;
}

/* Stop the alarm.  Is the error being handled its ring, and nothing else? */
bool
alarm_catch(Alarm *alarm)
{
	/* ProcessInterrupts threw before it had looked at the other interrupts. */
	InterruptPending = true;

	alarm_stop(alarm);
	return alarm->rang && cancels_counted() == alarm->cancels_before &&
		   geterrcode() == ERRCODE_QUERY_CANCELED;
}

/*
 * Do work under an alarm that is first due at once.  False means that the alarm
 * has stopped the work halfway: the caller must roll back, or raise an error.
 * It may read the catalogs to word that error, since an interrupt is never taken
 * with a buffer or an LWLock locked.
 */
bool
alarm_run(AlarmCheck check, void (*work)(void *arg), void *arg)
{
	MemoryContext context = CurrentMemoryContext;
	volatile bool done = false;
	Alarm alarm;

	alarm_start(&alarm, GetCurrentTimestamp() + MSEC / 2, check, arg);
	PG_TRY();
	{
		work(arg);
		/* A function that caught the ring has left some of its work undone. */
		done = !alarm_stop(&alarm);
	}
	PG_CATCH();
	{
		if (!alarm_catch(&alarm))
			PG_RE_THROW();
		MemoryContextSwitchTo(context);
		FlushErrorState();
	}
	PG_END_TRY();
	return done;
}
