/*
 * waitgraph.c
 *	  Who waits for whom, in the server's queues and outside them.
 *
 * The edges are read one at a time, so a path may never have existed as a
 * whole.  A path that lasts, as a deadlock's does, is always found.
 */
#include "postgres.h"

#include "base/compat.h"
#include "server/lockmgr.h"
#include "state/waiters.h"
#include "state/waitgraph.h"

/* The Blockers of the process with this proc_number; NIL if it is not waiting.
 */
List *
waitgraph_blockers(int number)
{
	PGPROC *proc = proc_by_number(number);
	Waiter waiter;

	if (lockmgr_awaited(proc, &waiter.tag, &waiter.mode) ||
		waiters_find(number, &waiter))
		return lockmgr_blockers(&waiter.tag, waiter.mode, proc);
	return NIL;
}

/* The proc_numbers of these Blockers, of theirs, and so on, up to ourselves. */
Bitmapset *
waitgraph_reach(List *blockers)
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
			queue = list_concat(queue, waitgraph_blockers(number));
	}
	return seen;
}

/* Is one of these Blockers waiting for this backend, directly or not? */
bool
waitgraph_leads_here(List *blockers)
{
	return bms_is_member(proc_number(MyProc), waitgraph_reach(blockers));
}
