/*
 * deadlock.c
 *	  Deadlocks that run through a wait for a permit.
 *
 * The server does not know of such a wait, and a cycle alone does not make it a
 * deadlock: any one holder that goes on will free a permit.  So a process is
 * stuck if it waits for a lock and one of its blockers is stuck, or if it waits
 * for a permit, all are held, and all their holders are stuck.  We assume that
 * every waiter is, and then strike out those that are not.
 *
 * Whoever looks chooses the same victim: of the stuck waiters for permits that
 * are themselves waited for, the one that came last.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/bitmapset.h"

#include "semaphore/deadlock.h"
#include "state/waiters.h"
#include "state/waitgraph.h"

/* The graph is an array of these, by process number. */
typedef struct Suspect
{
	bool stuck;
	List *blockers;
	TimestampTz permit_since; /* 0 unless it waits for a permit */
} Suspect;

static void
read_suspect(int number, Suspect *suspect)
{
	Waiter waiter;

	if (waiters_find(number, &waiter) && waiter.permits > 0)
	{
		suspect->permit_since = waiter.since;
		suspect->blockers = lockmgr_permit_holders(&waiter.tag, waiter.permits,
												   &suspect->stuck);
	}
	else
	{
		suspect->blockers = waitgraph_blockers(number);
		suspect->stuck = suspect->blockers != NIL;
	}
}

/* Returns the numbers of this backend and of all that its wait leads to. */
static List *
read_graph(Suspect *graph)
{
	List *numbers = list_make1_int(my_proc_number());

	for (int i = 0; i < list_length(numbers); i++)
	{
		int number = list_nth_int(numbers, i);
		ListCell *cell;

		CHECK_FOR_INTERRUPTS();
		read_suspect(number, &graph[number]);
		foreach(cell, graph[number].blockers)
			numbers =
				list_append_unique_int(numbers,
									   ((Blocker *) lfirst(cell))->number);
	}
	return numbers;
}

static bool
stays_stuck(const Suspect *graph, const Suspect *suspect)
{
	int stuck = 0;
	ListCell *cell;

	foreach(cell, suspect->blockers)
		stuck += graph[((Blocker *) lfirst(cell))->number].stuck;
	return suspect->permit_since != 0 ? stuck == list_length(suspect->blockers)
									  : stuck > 0;
}

/* Strike out those that will go on, and those that only stand behind a deadlock. */
static bool
strike_out(Suspect *graph, List *numbers)
{
	Bitmapset *awaited = NULL;
	bool changed = false;
	ListCell *cell;
	ListCell *blocker;

	foreach(cell, numbers)
	{
		if (!graph[lfirst_int(cell)].stuck)
			continue;
		foreach(blocker, graph[lfirst_int(cell)].blockers)
			awaited =
				bms_add_member(awaited, ((Blocker *) lfirst(blocker))->number);
	}
	foreach(cell, numbers)
	{
		Suspect *suspect = &graph[lfirst_int(cell)];

		if (suspect->stuck && !(stays_stuck(graph, suspect) &&
								bms_is_member(lfirst_int(cell), awaited)))
		{
			suspect->stuck = false;
			changed = true;
		}
	}
	return changed;
}

/* The process number of the last permit waiter to get stuck, or -1. */
static int
find_victim(void)
{
	Suspect *graph = palloc0(proc_count() * sizeof(Suspect));
	List *numbers = read_graph(graph);
	TimestampTz latest = 0;
	int victim = -1;

	while (strike_out(graph, numbers))
		CHECK_FOR_INTERRUPTS();

	for (int number = 0; number < MaxBackends; number++)
	{
		if (graph[number].stuck && graph[number].permit_since > latest)
		{
			victim = number;
			latest = graph[number].permit_since;
		}
	}
	return victim;
}

/*
 * Look for a deadlock that this backend's wait leads to.  Another victim is woken,
 * to look for itself.  The graph is not read at one instant, so we read it twice.
 */
bool
deadlock_chooses_me(void)
{
	int victim = find_victim();

	if (victim == my_proc_number())
		return find_victim() == victim;
	waiters_wake(victim);
	return false;
}
