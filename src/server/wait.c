/*
 * wait.c
 *	  Taking one lock from the server, at once or by a deadline.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "pgstat.h"
#include "storage/latch.h"

#include "base/compat.h"
#include "server/alarm.h"
#include "server/wait.h"

/* Take a lock if nobody stands in the way, on every version alike. */
bool
try_for_lock(LockRef *lock)
{
	if (lockmgr_try(lock))
		return true;

	/* Join the queue for a moment if the server may let us pass it. */
	return !NOWAIT_PASSES_WAITERS && lockmgr_held_in_any_mode(&lock->tag) &&
		   lockmgr_holders(&lock->tag, lock->mode) == NIL &&
		   wait_for_lock(lock, GetCurrentTimestamp());
}

/*
 * Wait in the server's queue for a lock that we do not hold in that mode.
 * The lock is held if this returns true, and not if it returns false or raises
 * an error.  lock_timeout does not apply.
 *
 * The alarm's error is caught without a subtransaction.  That is safe for this
 * one error: it comes from the CHECK_FOR_INTERRUPTS in the sleep, where the
 * place in the queue is all there is to clean up.  Any other is thrown again.
 */
bool
wait_for_lock(LockRef *lock, TimestampTz deadline)
{
	MemoryContext context = CurrentMemoryContext;
	int lock_timeout = LockTimeout;
	bool bounded = deadline != NO_DEADLINE;
	volatile bool granted = true;
	Alarm alarm;

	Assert(!lock_held_by_me(&lock->tag, lock->mode));

	if (bounded)
		alarm_start(&alarm, deadline, NULL, NULL);
	LockTimeout = 0;
	PG_TRY();
	{
		lock_acquire(&lock->tag, lock->mode, lock->session, false,
					 &lock->local);
		LockTimeout = lock_timeout;
		if (bounded)
			alarm_stop(&alarm);
	}
	PG_CATCH();
	{
		/* Leave the queue.  If the grant came first, this accepts it. */
		LockErrorCleanup();
		LockTimeout = lock_timeout;
		if (!bounded || !alarm_catch(&alarm))
		{
			if (lock_held_by_me(&lock->tag, lock->mode))
				LockRelease(&lock->tag, lock->mode, lock->session);
			PG_RE_THROW();
		}
		MemoryContextSwitchTo(context);
		FlushErrorState();
		granted = lock_held_by_me(&lock->tag, lock->mode);
	}
	PG_END_TRY();
	return granted;
}

static void
name_the_lock(void *name)
{
	errcontext("while waiting for lock %s", (const char *) name);
}

/* The same, for waits whose deadlock or cancel would show only a key. */
bool
wait_for_named_lock(LockRef *lock, const LockName *name, TimestampTz deadline)
{
	ErrorContextCallback callback = {error_context_stack, name_the_lock,
									 name_quoted(name)};
	bool granted;

	error_context_stack = &callback;
	granted = wait_for_lock(lock, deadline);
	error_context_stack = callback.previous;
	return granted;
}

/* Sleep for about that long, or until the latch is set. */
void
wait_briefly(Duration duration)
{
	(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
					 (long) ceil(duration_to_ms(Max(duration, 0))),
					 PG_WAIT_EXTENSION);
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
}
