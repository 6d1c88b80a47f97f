/*
 * waiters.c
 *	  Who waits in dbcoord, and how many may.
 *
 * The server's queues do not tell it all: paced DDL and leases wait outside
 * them, and a guard's waiter leaves its queue many times a second.
 *
 * Locking: each backend writes only its own slot, under one LWLock that makes
 * counting the waiters and joining them a single step.  A call that does not
 * wait never comes here.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/compat.h"
#include "base/config.h"
#include "server/lockmgr.h"
#include "state/waiters.h"

typedef struct Waiters
{
	LWLock lock;
	int lock_waiters; /* slots of kind WAITER_LOCK */
	Waiter slots[FLEXIBLE_ARRAY_MEMBER];
} Waiters;

static Waiters *waiters;

static Size
waiters_size(void)
{
	return offsetof(Waiters, slots) + mul_size(MaxBackends, sizeof(Waiter));
}

static void
waiters_initialize(void *address)
{
	shmem_initialize_lock(&((Waiters *) address)->lock);
}

static void
waiters_attach(void *address)
{
	waiters = address;
}

const SharedPart waiters_part = {waiters_size, waiters_initialize,
								 waiters_attach};

static Waiter *
vacate_own_slot(void)
{
	Waiter *slot = &waiters->slots[proc_number(MyProc)];

	if (slot->kind == WAITER_LOCK)
		waiters->lock_waiters--;
	slot->kind = WAITER_NONE;
	return slot;
}

static Admission
admit(const LOCKTAG *tag, int max_for_lock)
{
	int queued = 0;

	if (config_max_waiters >= 0 && waiters->lock_waiters >= config_max_waiters)
		return SERVER_QUEUE_FULL;
	if (max_for_lock < 0 || waiters->lock_waiters < max_for_lock)
		return ADMITTED;

	for (int i = 0; i < MaxBackends; i++)
	{
		if (waiters->slots[i].kind == WAITER_LOCK &&
			tag_equal(&waiters->slots[i].tag, tag))
			queued++;
	}
	return queued < max_for_lock ? ADMITTED : LOCK_QUEUE_FULL;
}

/* Replace what this backend waits for.  A negative limit means none. */
Admission
waiters_enter(const Waiter *waiter, int max_for_lock)
{
	Admission admission = ADMITTED;
	Waiter *slot;

	if (waiters == NULL)
		return ADMITTED;

	LWLockAcquire(&waiters->lock, LW_EXCLUSIVE);
	slot = vacate_own_slot();
	if (waiter->kind == WAITER_LOCK)
		admission = admit(&waiter->tag, max_for_lock);
	if (admission == ADMITTED)
	{
		*slot = *waiter;
		if (slot->kind == WAITER_LOCK)
			waiters->lock_waiters++;
	}
	LWLockRelease(&waiters->lock);
	return admission;
}

/* Returns whether this backend was a waiter, and which if "was" is given. */
bool
waiters_leave(Waiter *was)
{
	if (waiters == NULL ||
		waiters->slots[proc_number(MyProc)].kind == WAITER_NONE)
		return false;

	if (was != NULL)
		*was = waiters->slots[proc_number(MyProc)];
	LWLockAcquire(&waiters->lock, LW_EXCLUSIVE);
	vacate_own_slot();
	LWLockRelease(&waiters->lock);
	return true;
}

/* A DDL attempt has an id only if it awaits what the one before it did. */
static bool
copy_slot(int number, Waiter *copy)
{
	const Waiter *slot = &waiters->slots[number];

	if (slot->kind == WAITER_NONE)
		return false;
	*copy = *slot;
	if (slot->kind != WAITER_DDL_ATTEMPT)
		return true;

	if (!lockmgr_awaited(proc_by_number(number), &copy->tag, &copy->mode))
		return false;
	if (!tag_equal(&copy->tag, &slot->tag))
		copy->label.id[0] = '\0';
	return true;
}

bool
waiters_find(int number, Waiter *result)
{
	bool found;

	if (waiters == NULL || number >= MaxBackends)
		return false;

	LWLockAcquire(&waiters->lock, LW_SHARED);
	found = copy_slot(number, result);
	LWLockRelease(&waiters->lock);
	return found;
}

Waiter *
waiters_read(int *count)
{
	Waiter *copies = palloc(MaxBackends * sizeof(Waiter));

	*count = 0;
	LWLockAcquire(&waiters->lock, LW_SHARED);
	for (int number = 0; number < MaxBackends; number++)
	{
		if (copy_slot(number, &copies[*count]))
			(*count)++;
	}
	LWLockRelease(&waiters->lock);
	return copies;
}
