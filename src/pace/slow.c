/*
 * slow.c
 *	  Slow work on a table that stays in use.
 *
 * Such work holds at most ShareUpdateExclusiveLock, which stops no reader or
 * writer.  But they would all queue behind one who wants a stronger lock, so the
 * work gives way to that one.  It does not give way to VACUUM or ANALYZE, which
 * hold up nobody while they wait, and could otherwise keep it from ever ending.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/lmgr.h"

#include "pace/attempt.h"
#include "pace/pace.h"
#include "pace/slow.h"
#include "pace/wording.h"
#include "server/alarm.h"
#include "server/holdup.h"
#include "server/timeouts.h"
#include "state/duty.h"

/* Paced DDL queues for only 20 ms, and must be seen in that time. */
#define LOOK_EVERY (5 * MSEC)

#define LONG_WAIT (1000 * MSEC)

typedef struct SlowWork
{
	void (*work)(void *arg);
	void *arg;
	Instant deadline;
} SlowWork;

typedef struct Outwait
{
	Call call; /* must be first */
	LockRef lock;
	VirtualTransactionId *lockers; /* those that have not been seen to end */
	List *blockers;				   /* the same, for messages and deadlocks */
	Instant began;
	Instant next_notice;
	void (*if_long)(void);
} Outwait;

static bool running;

/* Are the statements that run now part of slow work? */
bool
slow_work_is_running(void)
{
	return running;
}

/*
 * A migration that wants the same lock as we have would run out of time.  A job
 * that wants a stronger one is paced, and steps back by itself.
 */
static bool
can_wait(int number)
{
	return duty_has(number, DUTY_JOB) ||
		   (holdup_is_maintenance(number) && !duty_has(number, DUTY_WATCHED));
}

/* Runs in a signal handler.  A moment's stronger lock of ours is pacing's affair. */
static TimestampTz
look_in(void *arg, TimestampTz now)
{
	Duration again = timeouts_disarm_lock();
	Holdup holdup = holdup_sample(can_wait);

	if (holdup.on_database || (holdup.on_table && !holdup.on_blocked) ||
		time_until(((SlowWork *) arg)->deadline) == 0)
		return ALARM_RING;
	return now + Min(again, LOOK_EVERY);
}

static void
do_work(void *arg)
{
	running = true;
	PG_TRY();
	{
		((SlowWork *) arg)->work(((SlowWork *) arg)->arg);
	}
	PG_FINALLY();
	{
		running = false;
	}
	PG_END_TRY();
}

/* False if it gave way or ran out of time; see alarm_run.  No lock_timeout applies. */
bool
slow_work_run(void (*work)(void *arg), void *arg, Instant deadline)
{
	return alarm_run(look_in, do_work, &(SlowWork){work, arg, deadline});
}

static void
report_long_wait(Outwait *wait, const char *table)
{
	List *blockers = still_blocking(wait->blockers, &wait->lock);
	const char *who = describe_blockers(&wait->lock.tag, blockers);

	if (leads_back_to_us(blockers))
		ereport(
			ERROR, errcode(ERRCODE_T_R_DEADLOCK_DETECTED),
			errmsg("deadlock detected"),
			errdetail("Table %s is %s, which is waiting for this connection.",
					  table, who),
			errhint("Nothing was changed; try again."));

	if (time_until(wait->next_notice) == 0 && blockers != NIL)
	{
		ereport(NOTICE,
				errmsg("waiting for the older users of table %s, %s", table,
					   who),
				errhidecontext(true));
		wait->next_notice = deadline_after(NOTICE_INTERVAL);
	}
	if (wait->if_long != NULL)
		wait->if_long();
	wait->if_long = NULL;
}

static bool
have_lockers_ended(Call *call)
{
	Outwait *wait = (Outwait *) call;
	Duration waited = instant_now() - wait->began;
	Label label = {0};

	while (VirtualTransactionIdIsValid(*wait->lockers) &&
		   VirtualXactLock(*wait->lockers, false))
		wait->lockers++;
	if (!VirtualTransactionIdIsValid(*wait->lockers))
		return true;

	(void) ddl_label_table(&label, wait->lock.tag.locktag_field2);
	if (waited >= LONG_WAIT)
		report_long_wait(wait, ddl_label_quoted(&label));
	call_blocked(call,
				 &(LockName){call->scope, utf8_from_cstring(pstrdup(label.id))},
				 wait->lock);
	call->obstacle.queue = false;
	call->obstacle.patience = pace_tick(waited);
	return false;
}

/*
 * Wait for the transactions that now have the table in a mode that conflicts with
 * this one, as WaitForLockers does.  But say whom we wait for, and fail if they
 * wait for us, also where the server cannot see that.  "if_long" may be NULL.
 */
void
outwait_lockers(Oid table, LOCKMODE mode, void (*if_long)(void))
{
	Outwait wait = {.lock.mode = mode,
					.began = instant_now(),
					.if_long = if_long};

	SET_LOCKTAG_RELATION(wait.lock.tag, MyDatabaseId, table);
	wait.lockers = GetLockConflicts(&wait.lock.tag, mode, NULL);
	if (!VirtualTransactionIdIsValid(*wait.lockers))
		return;

	/* Asking for this brings all weak locks into the table that we can read. */
	if (ConditionalLockRelationOid(table, ShareLock))
		UnlockRelationOid(table, ShareLock);
	wait.blockers = lockmgr_holders(&wait.lock.tag, mode);

	call_init(&wait.call, WAITER_DDL, utf8_from_cstring(SCOPE_DDL), NULL, false,
			  FOREVER);
	(void) call_run(&wait.call, have_lockers_ended);
}
