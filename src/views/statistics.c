/*
 * statistics.c
 *	  The views of what has happened, and their reset.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "miscadmin.h"
#include "utils/float.h"

#include "base/args.h"
#include "server/activity.h"
#include "state/holdinfo.h"
#include "state/budget.h"
#include "state/events.h"
#include "state/hotlocks.h"
#include "views/rows.h"
#include "views/scopes.h"

static void
put_timings(Rows *rows, const Timings *timings, const Gauge *current)
{
	bool any = timings->count > 0;

	put(rows, Int64GetDatum(timings->count));
	put_ms(rows, true, (double) timings->total);
	put_ms(rows, any,
		   (double) timings->total / (double) Max(timings->count, 1));
	put_ms(rows, any, (double) timings->max);
	put_ms(rows, any, timings_percentile(timings, 50));
	put_ms(rows, any, timings_percentile(timings, 95));
	put_ms(rows, any, timings_percentile(timings, 99));
	put_ms(rows, current->count > 0, (double) current->oldest);
}

PG_FUNCTION_INFO_V1(dbcoord_stats_1_0);
Datum
dbcoord_stats_1_0(PG_FUNCTION_ARGS)
{
	Rows rows;
	ScopeUsage usage;
	ListCell *cell;

	rows_begin(&rows, fcinfo);
	foreach(cell, scope_reports(&usage))
	{
		const ScopeReport *report = lfirst(cell);
		const ScopeStats *stats = report->stats;

		put_name(&rows, report->datname);
		put_text(&rows, report->scope);
		put(&rows, Int64GetDatum(report->holding.count));
		put(&rows, Int64GetDatum(report->waiting.count));
		put(&rows, Int64GetDatum(stats->acquired));
		for (int i = 0; i < COUNTED_OUTCOMES; i++)
			put(&rows, Int64GetDatum(stats->outcomes[i]));
		put_timings(&rows, &stats->wait, &report->waiting);
		put_timings(&rows, &stats->hold, &report->holding);
		put(&rows, TimestampTzGetDatum(stats->since));
		rows_next(&rows);
	}
	return 0;
}

static void
show_bucket(Rows *rows, const ScopeReport *report, const char *kind,
			double bound, int64 count)
{
	put_name(rows, report->datname);
	put_text(rows, report->scope);
	put_text(rows, kind);
	put_ms(rows, true, bound);
	put(rows, Int64GetDatum(count));
	rows_next(rows);
}

static void
show_histogram(Rows *rows, const ScopeReport *report, const char *kind,
			   const Timings *timings)
{
	for (Duration bound = HISTOGRAM_FIRST_BOUND; bound <= HISTOGRAM_LAST_BOUND;
		 bound *= 2)
		show_bucket(rows, report, kind, (double) bound,
					timings_at_most(timings, bound));
	show_bucket(rows, report, kind, get_float8_infinity(), timings->count);
}

PG_FUNCTION_INFO_V1(dbcoord_histogram_1_0);
Datum
dbcoord_histogram_1_0(PG_FUNCTION_ARGS)
{
	Rows rows;
	ScopeUsage usage;
	ListCell *cell;

	rows_begin(&rows, fcinfo);
	foreach(cell, scope_reports(&usage))
	{
		const ScopeReport *report = lfirst(cell);

		show_histogram(&rows, report, "wait", &report->stats->wait);
		show_histogram(&rows, report, "hold", &report->stats->hold);
	}
	return 0;
}

/*
 * A role that has waited for this lock, if possible one whose ids the caller
 * may see.  All of a lock's rows then show its id or none does, so they add up.
 */
static Oid
best_known_waiter(const HotLock *all, const HotLock *hot)
{
	for (const HotLock *other = all; other < all + HOT_LOCK_CAPACITY; other++)
	{
		if (other->waits > 0 && tag_equal(&other->tag, &hot->tag) &&
			strcmp(other->label.id, hot->label.id) == 0 &&
			may_see_role(other->role))
			return other->role;
	}
	return hot->role;
}

PG_FUNCTION_INFO_V1(dbcoord_hot_locks_1_0);
Datum
dbcoord_hot_locks_1_0(PG_FUNCTION_ARGS)
{
	Rows rows;
	const HotLock *all;

	rows_begin(&rows, fcinfo);
	all = hotlocks_read();
	for (const HotLock *hot = all; hot < all + HOT_LOCK_CAPACITY; hot++)
	{
		const char *datname =
			hot->waits > 0 ? visible_database(hot->database) : NULL;

		if (datname == NULL)
			continue;
		put_name(&rows, datname);
		put_label(&rows, &hot->label, best_known_waiter(all, hot));
		put_if(&rows, hot->tag.locktag_type == LOCKTAG_ADVISORY,
			   Int64GetDatum(tag_key(&hot->tag)));
		put(&rows, Int64GetDatum(hot->waits));
		put_ms(&rows, true, (double) hot->waited);
		rows_next(&rows);
	}
	return 0;
}

static Datum
list_events(FunctionCallInfo fcinfo, bool with_detail)
{
	Rows rows;
	int count;
	const Event *all;

	rows_begin(&rows, fcinfo);
	all = events_read(&count);
	for (const Event *event = all; event < all + count; event++)
	{
		const char *datname = visible_database(event->database);

		if (datname == NULL)
			continue;
		put(&rows, TimestampTzGetDatum(event->occurred_at));
		put_text(&rows, event_kinds[event->kind].name);
		put_name(&rows, datname);
		put_label(&rows, &event->label, event->role);
		put(&rows, Int32GetDatum(event->pid));
		put_text(&rows, event->application);
		put_pids(&rows, event->blockers, event->nblockers);
		put_text(&rows,
				 event->blockers[0] != 0 ? event->blocker_application : NULL);
		put_ms(&rows, true, (double) event->duration);
		if (with_detail)
			put_text(&rows,
					 event->detail[0] != '\0' && may_see_role(event->role)
						 ? utf8_to_server(event->detail)
						 : NULL);
		rows_next(&rows);
	}
	return 0;
}

PG_FUNCTION_INFO_V1(dbcoord_events_1_0);
Datum
dbcoord_events_1_0(PG_FUNCTION_ARGS)
{
	return list_events(fcinfo, false);
}

PG_FUNCTION_INFO_V1(dbcoord_events_1_1);
Datum
dbcoord_events_1_1(PG_FUNCTION_ARGS)
{
	return list_events(fcinfo, true);
}

PG_FUNCTION_INFO_V1(dbcoord_stats_info_1_0);
Datum
dbcoord_stats_info_1_0(PG_FUNCTION_ARGS)
{
	Rows rows;
	ScopeUsage usage;

	rows_begin(&rows, fcinfo);
	(void) scope_reports(&usage);
	put(&rows, Int32GetDatum(STATS_CAPACITY));
	put(&rows, Int32GetDatum(usage.scopes));
	put(&rows, Int64GetDatum(usage.overflow_calls));
	put(&rows, Int32GetDatum(budget_limit()));
	put(&rows, Int32GetDatum(budget_used()));
	put(&rows, Int64GetDatum((int64) holdinfo_unshared()));
	put(&rows, Int32GetDatum(event_kinds[EVENT_TIMEOUT].capacity));
	put(&rows, Int32GetDatum(HOT_LOCK_CAPACITY));
	put(&rows, Int64GetDatum((int64) shmem_size()));
	put(&rows, TimestampTzGetDatum(stats_last_reset()));
	rows_next(&rows);
	return 0;
}

PG_FUNCTION_INFO_V1(dbcoord_stats_reset);
Datum
dbcoord_stats_reset(PG_FUNCTION_ARGS)
{
	const char *scope = NULL;

	if (!PG_ARGISNULL(0))
	{
		Utf8 given = arg_scope(fcinfo, 0);

		scope = pnstrdup(given.data, given.len);
	}

	shmem_attach();
	hotlocks_forget(MyDatabaseId, scope);
	events_forget(MyDatabaseId, scope);
	PG_RETURN_TIMESTAMPTZ(stats_reset(MyDatabaseId, scope));
}
