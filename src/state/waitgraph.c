/*
 * waitgraph.c
 *	  Who waits for whom, in the server's queues and outside them.
 *
 * The edges are read one at a time, so a path may never have existed as a
 * whole.  A path that lasts, as a deadlock's does, is always found.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/compat.h"
#include "server/lockmgr.h"
#include "state/waiters.h"
#include "state/waitgraph.h"

static List *
blockers_of(int number, WaitFilter passing, void *arg)
{
	PGPROC *proc = proc_by_number(number);
	Waiter waiter;

	if (!lockmgr_awaited(proc, &waiter.tag, &waiter.mode) &&
		!waiters_find(number, &waiter))
		return NIL;
	if (passing != NULL && passing(number, &waiter.tag, arg))
		return NIL;
	return lockmgr_blockers(&waiter.tag, waiter.mode, proc);
}

static Bitmapset *
reach(List *blockers, WaitFilter passing, void *arg)
{
	List *queue = list_copy(blockers);
	Bitmapset *seen = NULL;

	for (int i = 0; i < list_length(queue); i++)
	{
		int number = ((Blocker *) list_nth(queue, i))->number;

		if (bms_is_member(number, seen))
			continue;
		seen = bms_add_member(seen, number);
		if (number != proc_number(MyProc))
			queue = list_concat(queue, blockers_of(number, passing, arg));
	}
	return seen;
}

/* The Blockers of the process with this proc_number; NIL if it has none. */
List *
waitgraph_blockers(int number)
{
	return blockers_of(number, NULL, NULL);
}

/* The proc_numbers of these Blockers, of theirs, and so on, up to ourselves. */
Bitmapset *
waitgraph_reach(List *blockers)
{
	return reach(blockers, NULL, NULL);
}

/* Is one of these Blockers waiting for this backend, directly or not? */
bool
waitgraph_leads_here(List *blockers)
{
	return waitgraph_leads_here_except(blockers, NULL, NULL);
}

/* The same, leaving out the waits that a filter expects to pass. */
bool
waitgraph_leads_here_except(List *blockers, WaitFilter passing, void *arg)
{
	return bms_is_member(proc_number(MyProc), reach(blockers, passing, arg));
}

/* Do we hold a lock that another could wait for, besides this and our vxid? */
bool
waitgraph_may_lead_here(const LOCKTAG *except)
{
	LockData *data = GetLockStatusData();

	for (int i = 0; i < data->nelements; i++)
	{
		const LockInstanceData *lock = &data->locks[i];

		if (lock->pid == MyProcPid &&
			lock->locktag.locktag_type != LOCKTAG_VIRTUALTRANSACTION &&
			!tag_equal(&lock->locktag, except))
			return true;
	}
	return false;
}
