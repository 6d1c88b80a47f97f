/*
 * scopes.c
 *	  Each scope's statistics, together with what is held and awaited now.
 *
 * The gauges are counted from hold infos and waiters' slots at each reading.
 * Nothing keeps them up to date, so nothing can leave them wrong.
 */
#include "postgres.h"

#include "utils/inval.h"

#include "base/compat.h"
#include "server/activity.h"
#include "state/holdinfo.h"
#include "state/waiters.h"
#include "views/scopes.h"

static void
count_holders(ScopeReport *reports, TimestampTz now)
{
	int count;
	const HoldInfo *infos = holdinfo_read(&count);
	const HoldInfo *last = NULL;
	int row = 0;

	for (const HoldInfo *info = infos; info < infos + count; info++)
	{
		Oid database = info->tag.locktag_field1;

		if (!info->named)
			continue;
		if (last == NULL || last->tag.locktag_field1 != database ||
			strcmp(last->label.scope, info->label.scope) != 0)
			row = stats_row_of(database, info->label.scope);
		last = info;
		gauge_add(&reports[row].holding, duration_between(info->since, now));
	}
}

static void
count_waiters(ScopeReport *reports, TimestampTz now)
{
	int count;
	const Waiter *waiters = waiters_read(&count);

	for (const Waiter *waiter = waiters; waiter < waiters + count; waiter++)
		gauge_add(&reports[stats_row_of(waiter->database, waiter->call_scope)]
					   .waiting,
				  duration_between(waiter->since, now));
}

static int64
calls_of(const ScopeStats *stats)
{
	int64 calls = stats->acquired;

	for (int i = OUTCOME_TIMEOUT; i < COUNTED_OUTCOMES; i++)
		calls += stats->outcomes[i];
	return calls;
}

/*
 * The ScopeReports that the caller may see.  Rows of dropped databases are
 * freed here, as dbcoord need not be loaded where a database is dropped.
 */
List *
scope_reports(ScopeUsage *usage)
{
	ScopeReport *reports = palloc0((STATS_CAPACITY + 1) * sizeof(ScopeReport));
	TimestampTz now = GetCurrentTimestamp();
	ScopeStats **rows;
	List *visible = NIL;

	count_holders(reports, now);
	count_waiters(reports, now);
	rows = stats_read();
	*usage = (ScopeUsage){0, calls_of(rows[STATS_CAPACITY])};

	/* A database that has a row must not be too new for our caches. */
	AcceptInvalidationMessages();

	for (int i = 0; i <= STATS_CAPACITY; i++)
	{
		ScopeReport *report = &reports[i];
		const ScopeStats *stats = report->stats = rows[i];

		if (stats == NULL)
			continue;
		if (i < STATS_CAPACITY)
		{
			report->datname = get_database_name(stats->database);
			if (report->datname == NULL)
			{
				stats_forget(stats->database, NULL);
				continue;
			}
			usage->scopes++;
		}
		else if (usage->overflow_calls + stats->hold.count +
					 report->holding.count + report->waiting.count ==
				 0)
			continue;

		report->scope = utf8_to_server(stats->scope);
		if (may_see_database(stats->database))
			visible = lappend(visible, report);
	}
	return visible;
}
