/*
 * holdup.c
 *	  Who is waiting for this backend, as a signal handler can tell.
 *
 * A handler can take no lock, and may have interrupted a change to the local
 * lock table.  So it reads the shared one while others change it, and writes
 * nothing.
 *
 * Why this is safe.  The entries of the shared tables are never freed and never
 * change their type.  Any link that we read, however stale, is therefore NULL or
 * leads to a link in an entry or a PGPROC.  It may lead us into another list, or
 * take a list's head for an item, so each walk has a bound, and we check each
 * pointer before we follow it.
 *
 * So a sample can be wrong, if it is taken just as a lock changes hands.  Use it
 * only where one wrong sample among many does no harm.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/shmem.h"

#include "base/compat.h"
#include "server/holdup.h"
#include "server/relation.h"
#include "server/lockmgr.h"

/* Enough for a waiter that is no migration itself. */
#define MAX_LOCKS_IN_PARTITION 64

#define foreach_racily(link, head, bound)                                      \
	for (int steps_ = ((link) = next_link(&(head)), (bound));                  \
		 steps_ > 0 && (link) != NULL && (link) != (dlist_node *) &(head);     \
		 steps_--, (link) = next_link(link))

#define proclock_of(link, member)                                              \
	((volatile PROCLOCK *) ((char *) (link) -offsetof(PROCLOCK, member)))

static dlist_node *
next_link(const volatile void *link)
{
	dlist_node *next = ((const volatile dlist_node *) link)->next;

	return ShmemAddrIsValid(next) ? next : NULL;
}

static LOCKMASK
modes_held(const LOCK *lock, const PGPROC *proc)
{
	dlist_node *link;

	foreach_racily(link, lock->procLocks, proc_count())
	{
		if (proclock_of(link, lockLink)->tag.myProc == proc)
			return proclock_of(link, lockLink)->holdMask;
	}
	return 0;
}

/* A waiter for a row holds its tuple lock, unless it inserts a duplicate. */
static const LOCK *
tuple_lock_of(const PGPROC *proc)
{
	for (int i = 0; i < NUM_LOCK_PARTITIONS; i++)
	{
		dlist_node *link;

		foreach_racily(link, proc->myProcLocks[i], MAX_LOCKS_IN_PARTITION)
		{
			const LOCK *lock = proclock_of(link, procLink)->tag.myLock;

			if (ShmemAddrIsValid(lock) &&
				lock->tag.locktag_type == LOCKTAG_TUPLE)
				return lock;
		}
	}
	return NULL;
}

/* Those who want the same row queue behind the first. */
static void
count_row_waiters(Holdup *holdup, const PGPROC *first)
{
	const LOCK *tuple = tuple_lock_of(first);

	if (tuple == NULL)
		return;
	holdup->waiters += Max(tuple->nRequested - tuple->nGranted, 0);
	if (!OidIsValid(holdup->table))
		holdup->table = tuple->tag.locktag_field2;
}

static bool
is_behind_my_request(int number, const LOCK *lock, LOCKMASK conflicts)
{
	return lock == ((volatile PGPROC *) MyProc)->waitLock &&
		   (LOCKBIT_ON(MyProc->waitLockMode) & conflicts &
			WRITE_BLOCKING_MODES) &&
		   lockmgr_queued_since(number) >=
			   lockmgr_queued_since(my_proc_number());
}

/* Returns whether the process counts as a waiter. */
static bool
note_waiter(Holdup *holdup, int number, const LOCK *lock)
{
	const PGPROC *proc = &ProcGlobal->allProcs[number];
	LOCKTAG tag = lock->tag;
	LOCKMODE mode = ((const volatile PGPROC *) proc)->waitLockMode;
	LOCKMASK conflicts;
	LOCKMASK against;

	if (tag.locktag_lockmethodid != DEFAULT_LOCKMETHOD)
		return false;
	conflicts = GetLockTagsMethodTable(&tag)->conflictTab[mode];
	against = modes_held(lock, MyProc) & conflicts;

	if (tag.locktag_type == LOCKTAG_OBJECT &&
		tag.locktag_field2 == DatabaseRelationId)
		holdup->on_database |= against != 0;

	if (tag.locktag_type == LOCKTAG_TRANSACTION && against != 0)
	{
		count_row_waiters(holdup, proc);
		return true;
	}

	if (tag.locktag_type != LOCKTAG_RELATION ||
		(against == 0 && !is_behind_my_request(number, lock, conflicts)))
		return false;
	holdup->table = tag.locktag_field2;
	holdup->on_table |= against != 0;
	holdup->on_blocked |= (against & WRITE_BLOCKING_MODES) != 0;
	holdup->on_request |= against == 0;
	return true;
}

/* Does it wait as VACUUM, ANALYZE or a concurrent build does?  That stops nobody. */
bool
holdup_is_maintenance(int number)
{
	LOCKTAG tag;
	LOCKMODE mode;

	return lockmgr_awaited(number, &tag, &mode) &&
		   mode == ShareUpdateExclusiveLock;
}

/* Autovacuum and our own parallel workers never count.  "exempt" may be NULL. */
Holdup
holdup_sample(HoldupExemption exempt)
{
	Holdup holdup = {0};

	for (int number = 0; number < MaxBackends; number++)
	{
		const volatile PGPROC *proc = &ProcGlobal->allProcs[number];
		const LOCK *lock = proc->waitLock;
		TimestampTz since;

		if (lock == NULL || proc == MyProc || proc->lockGroupLeader == MyProc ||
			(proc->statusFlags & PROC_IS_AUTOVACUUM) ||
			(exempt != NULL && exempt(number)) ||
			!note_waiter(&holdup, number, lock))
			continue;

		holdup.waiters++;
		if ((since = lockmgr_queued_since(number)) != 0)
			holdup.longest = Max(holdup.longest, GetCurrentTimestamp() - since);
	}
	return holdup;
}
