/*
 * blockers.c
 *	  The roots behind the view coord_blockers.
 *
 * We follow each wait for an advisory lock or of paced DDL, through waits of
 * any kind, to the processes that wait for nothing.  Then we count backwards.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/compat.h"
#include "server/lockmgr.h"
#include "state/waiters.h"
#include "state/waitgraph.h"
#include "views/rows.h"

/* The graph is an array of these, by proc_number. */
typedef struct Vertex
{
	bool queued;		   /* for following */
	bool blocked;		   /* by someone */
	TimestampTz since;	   /* if it is, and we know */
	const Blocker *as_met; /* if it blocks someone */
	List *behind;		   /* the proc_numbers that it blocks directly */
} Vertex;

static TimestampTz
queued_since(int number)
{
	return (TimestampTz) pg_atomic_read_u64(&proc_by_number(number)->waitStart);
}

/* The proc_numbers of the waiters that we start from. */
static List *
find_waiters(Vertex *graph)
{
	List *numbers = NIL;
	int count;
	const Waiter *waiters = waiters_read(&count);

	for (int i = 0; i < count; i++)
		graph[waiters[i].number].since = waiters[i].since;

	for (int number = 0; number < MaxBackends; number++)
	{
		LOCKTAG tag;
		LOCKMODE mode;

		if (graph[number].since != 0 ||
			(lockmgr_awaited(proc_by_number(number), &tag, &mode) &&
			 tag.locktag_type == LOCKTAG_ADVISORY))
		{
			graph[number].queued = true;
			numbers = lappend_int(numbers, number);
		}
	}
	return numbers;
}

static Vertex *
build_graph(void)
{
	Vertex *graph = palloc0(lockmgr_proc_count() * sizeof(Vertex));
	List *queue = find_waiters(graph);

	for (int i = 0; i < list_length(queue); i++)
	{
		int number = list_nth_int(queue, i);
		ListCell *cell;

		CHECK_FOR_INTERRUPTS();
		if (graph[number].since == 0)
			graph[number].since = queued_since(number);

		foreach(cell, waitgraph_blockers(number))
		{
			const Blocker *blocker = lfirst(cell);
			Vertex *vertex = &graph[blocker->number];

			graph[number].blocked = true;
			vertex->as_met = blocker;
			vertex->behind = lappend_int(vertex->behind, number);
			if (!vertex->queued)
				queue = lappend_int(queue, blocker->number);
			vertex->queued = true;
		}
	}
	return graph;
}

static void
show_root(Rows *rows, const Vertex *graph, int root, const char *datname)
{
	const Blocker *blocker = graph[root].as_met;
	List *queue = list_make1_int(root);
	Bitmapset *seen = NULL;
	TimestampTz now = GetCurrentTimestamp();
	TimestampTz earliest = now;

	for (int i = 0; i < list_length(queue); i++)
	{
		ListCell *cell;

		foreach(cell, graph[list_nth_int(queue, i)].behind)
		{
			int number = lfirst_int(cell);

			if (bms_is_member(number, seen))
				continue;
			seen = bms_add_member(seen, number);
			queue = lappend_int(queue, number);
			if (graph[number].since != 0)
				earliest = Min(earliest, graph[number].since);
		}
	}

	put_if(rows, blocker->pid != 0, Int32GetDatum(blocker->pid));
	put_if(rows, blocker->pid == 0, TransactionIdGetDatum(blocker->xid));
	put_name(rows, datname);
	put(rows, Int32GetDatum(bms_num_members(seen)));
	put_ms(rows, true, (double) (now - earliest));
	rows_next(rows);
}

PG_FUNCTION_INFO_V1(dbcoord_blockers_1_0);
Datum
dbcoord_blockers_1_0(PG_FUNCTION_ARGS)
{
	Rows rows;
	const Vertex *graph;

	rows_begin(&rows, fcinfo);
	graph = build_graph();
	for (int number = 0; number < lockmgr_proc_count(); number++)
	{
		Oid database = proc_by_number(number)->databaseId;
		const char *datname;

		if (graph[number].as_met == NULL || graph[number].blocked)
			continue;

		/* A standby's startup process, for one, is in no database. */
		datname = visible_database(database);
		if (datname != NULL || !OidIsValid(database))
			show_root(&rows, graph, number, datname);
	}

	/* The view goes on to pg_stat_get_activity, which must be as fresh. */
	pgstat_clear_backend_activity_snapshot();
	return 0;
}
