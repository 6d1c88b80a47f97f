/*
 * alarm.c
 *	  Interrupting our own lock wait without swallowing a cancel.
 *
 * The only way out of a lock wait is the error that QueryCancelPending raises.
 * lock_timeout, statement_timeout and a client's cancel all set that one flag,
 * so whoever catches the first can lose one of the others with it.  An alarm
 * sets the flag too, but it counts the SIGINTs by which the others arrive, and
 * claims the error only if there was none.
 *
 * Every alarm_start is paired with alarm_stop or, in PG_CATCH, alarm_catch.
 * Alarms nest: the outer one is suspended while the inner one runs.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "utils/timeout.h"

#include "server/alarm.h"

static TimeoutId timer = MAX_TIMEOUTS;
static Alarm *volatile current;
static struct sigaction server_action;
static volatile sig_atomic_t cancels;

static void
handle_sigint(int signo)
{
	cancels++;
	if (server_action.sa_handler != SIG_IGN)
		server_action.sa_handler(signo);
}

static void
handle_timer(void)
{
	Alarm *alarm = current;

	/* A FATAL error leaves us running while the backend is taken apart. */
	if (proc_exit_inprogress)
		return;

	if (alarm->check != NULL)
	{
		TimestampTz again = alarm->check(alarm->arg, GetCurrentTimestamp());

		if (again != ALARM_RING)
		{
			enable_timeout_at(timer, again);
			return;
		}
	}

	alarm->rang = true;
	QueryCancelPending = true;
	InterruptPending = true;
	SetLatch(MyLatch);
}

void
alarm_start(Alarm *alarm, TimestampTz due, AlarmCheck check, void *arg)
{
	/* Not in _PG_init: a new backend forgets the postmaster's timeouts. */
	if (timer == MAX_TIMEOUTS)
		timer = RegisterTimeout(USER_TIMEOUT, handle_timer);

	if (current != NULL)
		disable_timeout(timer, false);
	else
	{
		struct sigaction action = {.sa_handler = handle_sigint,
								   .sa_flags = SA_RESTART};

		sigemptyset(&action.sa_mask);
		sigaction(SIGINT, &action, &server_action);
	}

	alarm->check = check;
	alarm->arg = arg;
	alarm->outer = current;
	alarm->rang = false;
	alarm->cancels_before = cancels;

	/* A cancel that arrived before we began to count is as real as any. */
	if (QueryCancelPending)
		alarm->cancels_before--;

	pg_compiler_barrier();
	current = alarm;
	enable_timeout_at(timer, due);
}

void
alarm_stop(Alarm *alarm)
{
	Assert(current == alarm);
	disable_timeout(timer, false);

	/* Withdraw a ring that came too late.  In this order no SIGINT is lost. */
	if (alarm->rang && QueryCancelPending)
	{
		QueryCancelPending = false;
		if (cancels != alarm->cancels_before)
			QueryCancelPending = true;
	}

	current = alarm->outer;
	if (current == NULL)
		sigaction(SIGINT, &server_action, NULL);
	else if (!current->rang)
		enable_timeout_at(timer, GetCurrentTimestamp());
}

/* Stop the alarm.  Is the error being handled its ring, and nothing else? */
bool
alarm_catch(Alarm *alarm)
{
	/* ProcessInterrupts threw before it had looked at the other interrupts. */
	InterruptPending = true;

	alarm_stop(alarm);
	return alarm->rang && cancels == alarm->cancels_before &&
		   geterrcode() == ERRCODE_QUERY_CANCELED;
}
