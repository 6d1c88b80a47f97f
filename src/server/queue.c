/*
 * queue.c
 *	  Taking one lock from the server, at once or by a deadline.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/compat.h"
#include "server/alarm.h"
#include "server/queue.h"
#include "server/timeouts.h"

/* Take a lock if nobody stands in the way, on every version alike. */
bool
try_for_lock(LockRef *lock)
{
	if (lockmgr_try(lock))
		return true;

	/* Join the queue for a moment if the server may let us pass it. */
	return !NOWAIT_PASSES_WAITERS && lockmgr_held_modes(&lock->tag) != 0 &&
		   lockmgr_holders(&lock->tag, lock->mode) == NIL &&
		   wait_for_lock(lock, 0);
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
wait_for_lock(LockRef *lock, Duration patience)
{
	MemoryContext context = CurrentMemoryContext;
	WaitTimeouts timeouts;
	bool bounded = patience != FOREVER;
	volatile bool granted = true;
	Alarm alarm;

	Assert(!lock_held_by_me(&lock->tag, lock->mode));

	if (bounded)
		alarm_start(&alarm, GetCurrentTimestamp() + patience, NULL, NULL);
	timeouts = timeouts_begin_wait();
	PG_TRY();
	{
		lock_acquire(&lock->tag, lock->mode, lock->session, false,
					 &lock->local);
		timeouts_end_wait(timeouts);
		if (bounded)
			alarm_stop(&alarm);
	}
	PG_CATCH();
	{
		/* Leave the queue.  If the grant came first, this accepts it. */
		LockErrorCleanup();
		timeouts_end_wait(timeouts);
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

/* Sleep outside the queue, and end this backend if its client goes meanwhile. */
void
wait_outside_queue(Duration patience)
{
	WaitTimeouts timeouts = timeouts_begin_wait();

	PG_TRY();
	{
		proc_sleep(patience);
	}
	PG_FINALLY();
	{
		timeouts_end_wait(timeouts);
	}
	PG_END_TRY();
}
