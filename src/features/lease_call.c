/*
 * lease_call.c
 *	  Running a call on a lease as a series of attempts that never wait.
 *
 * An attempt can be stopped by the lease's locks, by a lock on the table, by a
 * transaction that is changing the row, or by a live owner.  It then gives back
 * all that it took, and the call waits for that one obstacle.  So a waiter
 * holds up nobody, and the order of the locks cannot cause a deadlock.
 *
 * A lock that was waited for is kept through the next attempt.  Two waiters
 * could otherwise go on taking it from each other.
 *
 * However often it waits, a call is one episode in the scope dbcoord.lease.
 * That is why it does not use acquire(), which would count each lock's wait.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/resowner.h"

#include "features/lease_call.h"
#include "features/lease_commit.h"
#include "features/lease_store.h"
#include "server/wait.h"

/* Enter a lock in the ledger, before it is requested. */
static LockRef *
open_step(Grants *grants, const LockRef *lock, const LockName *name)
{
	LockStep *step = &grants->steps[grants->nsteps];

	Assert(grants->nsteps < (int) lengthof(grants->steps));
	*step = (LockStep){.tag = lock->tag, .mode = lock->mode, .name = *name};
	grants->nsteps++;
	holds_open(step, false);
	return &step->hold->lock;
}

static void
note_granted(Grants *grants)
{
	holds_granted(grants->steps[grants->ngranted++].hold,
				  GetCurrentTimestamp());
}

static void
give_back(Grants *grants)
{
	holds_abandon(grants->steps, grants->nsteps, grants->ngranted);
	grants->nsteps = grants->ngranted = 0;
}

static void
keep(Grants *grants)
{
	int count = grants->ngranted;

	if (count == 0)
		return;
	holds_claim(grants->steps, count, &no_policy, GetCurrentTimestamp());
	grants->nsteps = grants->ngranted = 0;
	for (int i = 0; i < count; i++)
		stats_count_acquired(grants->steps[i].name.scope, 1);
}

/* Take one of a lease's locks, or note it as the obstacle. */
bool
lease_call_lock(LeaseCall *call, const char *scope, Utf8 name, LOCKMODE mode)
{
	LockName lock_name = {utf8_from_cstring(scope), name};
	LockRef lock = {tag_from_key(name_key_cached(&lock_name)), mode};

	if (try_for_lock(open_step(&call->taken, &lock, &lock_name)))
	{
		note_granted(&call->taken);
		return true;
	}
	call->obstacle = lock;
	call->obstacle_name = lock_name;
	return false;
}

/* Note a live lease as the obstacle.  "rings" is from before it was read. */
void
lease_call_await_owner(LeaseCall *call, Utf8 name, uint32 rings,
					   TimestampTz expires_at)
{
	call->obstacle_name = (LockName){utf8_from_cstring(SCOPE_LEASE), name};
	call->obstacle =
		(LockRef){tag_from_key(name_key(&call->obstacle_name)), MODE_EXCLUSIVE};
	call->awaits_owner = true;
	call->rings = rings;
	call->expires_at = expires_at;
}

static bool
attempt_once(LeaseCall *call, LeaseAttempt attempt, void *arg)
{
	bool done = false;

	call->obstacle.mode = NoLock;
	call->obstacle_name = (LockName){utf8_from_cstring(SCOPE_LEASE),
									 utf8_from_cstring(LEASE_STORE)};
	call->awaits_owner = false;

	/* The calling statement may itself have changed the table. */
	CommandCounterIncrement();

	call->store =
		lease_store_open(call->schema, call->store_mode, &call->obstacle);
	if (call->store != NULL)
	{
		done = attempt(call, arg);
		table_close(call->store, call->store_mode);
	}

	if (done)
		keep(&call->taken);
	else
		give_back(&call->taken);
	give_back(&call->awaited);
	return done;
}

static bool
wait_in_queue(LeaseCall *call, TimestampTz deadline)
{
	LockRef *lock =
		open_step(&call->awaited, &call->obstacle, &call->obstacle_name);
	bool granted = wait_for_named_lock(lock, &call->obstacle_name, deadline);

	if (granted)
		note_granted(&call->awaited);
	else
		give_back(&call->awaited);
	return granted;
}

/* OUTCOME_GRANTED means that it is time for another attempt. */
static Outcome
wait_for_obstacle(LeaseCall *call, TimestampTz started)
{
	TimestampTz deadline = deadline_after(started, call->timeout);

	if (!call->contended)
		episode_begin(&call->episode, WAITER_LOCK,
					  utf8_from_cstring(SCOPE_LEASE), started);
	call->contended = true;
	episode_blocked(&call->episode, &call->obstacle, &call->obstacle_name);

	if (call->timeout == 0)
		return OUTCOME_BUSY;
	if (!episode_wait(&call->episode, no_policy.max_waiters))
		return OUTCOME_REJECTED;
	if (GetCurrentTimestamp() >= deadline)
		return OUTCOME_TIMEOUT;

	if (!call->awaits_owner)
		return wait_in_queue(call, deadline) ? OUTCOME_GRANTED
											 : OUTCOME_TIMEOUT;
	lease_listen(call->obstacle_name.id, call->rings,
				 Min(call->expires_at, deadline));
	return OUTCOME_GRANTED;
}

static Outcome
attempt_until_deadline(LeaseCall *call, LeaseAttempt attempt, void *arg)
{
	TimestampTz started = GetCurrentTimestamp();
	Outcome outcome = OUTCOME_GRANTED;

	while (outcome == OUTCOME_GRANTED && !attempt_once(call, attempt, arg))
	{
		CHECK_FOR_INTERRUPTS();
		if (call->obstacle.mode != NoLock)
			outcome = wait_for_obstacle(call, started);
		MemoryContextReset(CurrentMemoryContext);
	}
	return outcome;
}

/* Unless the result is OUTCOME_GRANTED, nothing more is held than before. */
Outcome
lease_call_run(LeaseCall *call, LeaseAttempt attempt, void *arg)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext scratch = AllocSetContextCreate(caller, "dbcoord lease call",
												  ALLOCSET_DEFAULT_SIZES);
	ResourceOwner owner = CurrentResourceOwner;
	Outcome outcome;

	shmem_attach_if_possible();

	/* The locks must last as long as the row, and a cursor's end if it fails. */
	CurrentResourceOwner = CurTransactionResourceOwner;
	PG_TRY();
	{
		MemoryContextSwitchTo(scratch);
		outcome = attempt_until_deadline(call, attempt, arg);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(caller);
		give_back(&call->taken);
		give_back(&call->awaited);
		if (call->contended)
			episode_catch(&call->episode);
		PG_RE_THROW();
	}
	PG_END_TRY();

	CurrentResourceOwner = owner;
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	if (call->contended)
		episode_end(&call->episode, outcome);
	return outcome;
}
