/*
 * metrics.c
 *	  coord_metrics(): the statistics in the Prometheus text format.
 */
#include "postgres.h"

#include "access/table.h"
#include "lib/stringinfo.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"

#include "base/compat.h"
#include "job/await.h"
#include "job/job.h"
#include "lease/store.h"
#include "server/owntable.h"
#include "state/budget.h"
#include "views/scopes.h"

typedef struct Family
{
	const char *name;
	const char *help;
} Family;

static const Family outcome_families[COUNTED_OUTCOMES] = {
	[OUTCOME_GRANTED] = {"contended_total",
						 "Calls that got their locks after a wait."},
	[OUTCOME_TIMEOUT] = {"timeouts_total", "Calls whose wait ran out."},
	[OUTCOME_BUSY] = {"busy_total", "Calls refused at a timeout of 0."},
	[OUTCOME_REJECTED] = {"rejected_total", "Calls refused by a full queue."},
	[OUTCOME_DEADLOCK] = {"deadlocks_total", "Waits ended by a deadlock."},
	[OUTCOME_ERROR] = {"errors_total", "Waits that failed in any other way."},
};

/*
 * One bad byte makes Prometheus refuse a whole scrape.  A SQL_ASCII scope can
 * have one, and so can a database's name, so those become \xNN.
 */
static void
append_label(StringInfo out, const char *label, const char *value)
{
	int encoding =
		GetDatabaseEncoding() == PG_SQL_ASCII ? PG_UTF8 : GetDatabaseEncoding();
	const char *end = value + strlen(value);

	appendStringInfo(out, "%s=\"", label);
	while (value < end)
	{
		int len =
			pg_encoding_verifymbchar(encoding, value, (int) (end - value));

		if (len < 0)
			appendStringInfo(out, "\\\\x%02x", (unsigned char) *value);
		else if (*value == '"' || *value == '\\' || *value == '\n')
			appendStringInfo(out, "\\%c", *value == '\n' ? 'n' : *value);
		else
			appendBinaryStringInfo(out, value, len);
		value += Max(len, 1);
	}
	appendStringInfoChar(out, '"');
}

/* Everything of a sample but its value.  "le" is for histograms. */
static void
append_series(StringInfo out, const char *name, const char *suffix,
			  const ScopeReport *report, const char *le)
{
	appendStringInfo(out, "dbcoord_%s%s{", name, suffix);
	append_label(out, "database", report->datname ? report->datname : "");
	append_label(out, ",scope", report->scope);
	if (le != NULL)
		append_label(out, ",le", le);
	appendStringInfoString(out, "} ");
}

static void
append_count(StringInfo out, int64 count)
{
	appendStringInfo(out, INT64_FORMAT "\n", count);
}

static char *
seconds(Duration duration)
{
	return psprintf("%.6f", (double) duration / USECS_PER_SEC);
}

static void
begin_family(StringInfo out, const Family *family, const char *type)
{
	appendStringInfo(out, "# HELP dbcoord_%s %s\n# TYPE dbcoord_%s %s\n",
					 family->name, family->help, family->name, type);
}

/* "offset" is that of a Gauge in ScopeReport. */
static void
write_gauges(StringInfo out, List *reports, size_t offset, Family count,
			 Family oldest)
{
	ListCell *cell;

	begin_family(out, &count, "gauge");
	foreach(cell, reports)
	{
		append_series(out, count.name, "", lfirst(cell), NULL);
		append_count(out, ((Gauge *) ((char *) lfirst(cell) + offset))->count);
	}

	begin_family(out, &oldest, "gauge");
	foreach(cell, reports)
	{
		append_series(out, oldest.name, "", lfirst(cell), NULL);
		appendStringInfo(
			out, "%s\n",
			seconds(((Gauge *) ((char *) lfirst(cell) + offset))->oldest));
	}
}

/* "offset" is that of an int64 in ScopeStats. */
static void
write_counter(StringInfo out, List *reports, size_t offset, Family family)
{
	ListCell *cell;

	begin_family(out, &family, "counter");
	foreach(cell, reports)
	{
		const ScopeReport *report = lfirst(cell);

		append_series(out, family.name, "", report, NULL);
		append_count(out,
					 *(const int64 *) ((const char *) report->stats + offset));
	}
}

/* "offset" is that of a Timings in ScopeStats. */
static void
write_histogram(StringInfo out, List *reports, size_t offset, Family family)
{
	ListCell *cell;

	begin_family(out, &family, "histogram");
	foreach(cell, reports)
	{
		const ScopeReport *report = lfirst(cell);
		const Timings *timings =
			(const Timings *) ((const char *) report->stats + offset);

		for (Duration bound = HISTOGRAM_FIRST_BOUND;
			 bound <= HISTOGRAM_LAST_BOUND; bound *= 2)
		{
			append_series(out, family.name, "_bucket", report, seconds(bound));
			append_count(out, timings_at_most(timings, bound));
		}
		append_series(out, family.name, "_bucket", report, "+Inf");
		append_count(out, timings->count);
		append_series(out, family.name, "_sum", report, NULL);
		appendStringInfo(out, "%s\n", seconds(timings->total));
		append_series(out, family.name, "_count", report, NULL);
		append_count(out, timings->count);
	}
}

static void
write_server_gauge(StringInfo out, Family family, int64 value)
{
	begin_family(out, &family, "gauge");
	appendStringInfo(out, "dbcoord_%s ", family.name);
	append_count(out, value);
}

/* Room for a permit's scope, in any encoding. */
#define LEASE_SCOPE_SIZE 512

typedef struct LeaseTally
{
	char scope[LEASE_SCOPE_SIZE];
	int64 count;
	TimestampTz first;
} LeaseTally;

static void
tally_lease(const text *scope, TimestampTz acquired_at, void *tallies)
{
	char buffer[LEASE_SCOPE_SIZE];
	LeaseTally *tally;
	bool found;

	text_to_cstring_buffer(scope, buffer, sizeof(buffer));
	tally = hash_search(tallies, lease_users_scope(buffer), HASH_ENTER, &found);
	tally->count = found ? tally->count + 1 : 1;
	tally->first = found ? Min(tally->first, acquired_at) : acquired_at;
}

static int
compare_scopes(const ListCell *a, const ListCell *b)
{
	return strcmp(((ScopeReport *) lfirst(a))->scope,
				  ((ScopeReport *) lfirst(b))->scope);
}

/* This database's live leases by scope, as if held.  A scrape never waits. */
static List *
lease_reports(Oid schema)
{
	Relation store = lease_store_open(schema, AccessShareLock, NULL);
	HASHCTL layout = {.keysize = LEASE_SCOPE_SIZE,
					  .entrysize = sizeof(LeaseTally),
					  .hcxt = CurrentMemoryContext};
	HTAB *tallies = hash_create("dbcoord lease scopes", 16, &layout,
								HASH_ELEM | HASH_STRINGS | HASH_CONTEXT);
	HASH_SEQ_STATUS status;
	const LeaseTally *tally;
	List *reports = NIL;

	if (store == NULL)
		return NIL;
	lease_visit_live(store, tally_lease, tallies);
	table_close(store, AccessShareLock);

	hash_seq_init(&status, tallies);
	while ((tally = hash_seq_search(&status)) != NULL)
	{
		ScopeReport *report = palloc(sizeof(ScopeReport));

		*report =
			(ScopeReport){get_database_name(MyDatabaseId), tally->scope,
						  .holding = {tally->count,
									  duration_between(Max(tally->first, 0),
													   GetCurrentTimestamp())}};
		reports = lappend(reports, report);
	}
	list_sort(reports, compare_scopes);
	return reports;
}

/* This database's jobs, by state.  One that can have none has no such series. */
static void
write_jobs(StringInfo out)
{
	static const Family families[] = {
		{"ddl_jobs", "Unfinished jobs of online DDL."},
		{"oldest_ddl_job_seconds", "Age of the oldest such job."}};
	Relation store = job_store_try_open();
	Gauge gauges[JOB_STATES] = {0};
	int blocked = 0;
	List *jobs;
	ListCell *cell;

	if (store == NULL)
		return;
	jobs = jobs_find_all();
	foreach(cell, jobs)
	{
		const Job *job = lfirst(cell);
		JobStatus status = job_status(job, jobs);

		blocked += status.blockers != NIL;
		gauge_add(&gauges[status.state],
				  duration_between(Max(job->queued_at, 0),
								   GetCurrentTimestamp()));
	}
	table_close(store, AccessShareLock);

	for (const Family *family = families;
		 family < families + lengthof(families); family++)
	{
		begin_family(out, family, "gauge");
		for (int i = 0; i < JOB_STATES; i++)
		{
			appendStringInfo(out, "dbcoord_%s{", family->name);
			append_label(out, "database", get_database_name(MyDatabaseId));
			appendStringInfo(out, ",state=\"%s\"} %s\n", job_state_names[i],
							 family == families
								 ? psprintf(INT64_FORMAT, gauges[i].count)
								 : seconds(gauges[i].oldest));
		}
	}
	begin_family(out,
				 &(Family){"blocked_ddl_jobs",
						   "Those that wait for another transaction."},
				 "gauge");
	appendStringInfoString(out, "dbcoord_blocked_ddl_jobs{");
	append_label(out, "database", get_database_name(MyDatabaseId));
	appendStringInfo(out, "} %d\n", blocked);
}

PG_FUNCTION_INFO_V1(dbcoord_metrics);
Datum
dbcoord_metrics(PG_FUNCTION_ARGS)
{
	StringInfo out = makeStringInfo();
	ScopeUsage usage;
	List *reports;

	shmem_attach();
	reports = scope_reports(&usage);

	write_gauges(out, reports, offsetof(ScopeReport, holding),
				 (Family){"holding", "Locks held now."},
				 (Family){"oldest_hold_seconds", "Age of the oldest hold."});
	write_gauges(out, reports, offsetof(ScopeReport, waiting),
				 (Family){"waiting", "Calls waiting now."},
				 (Family){"oldest_wait_seconds", "Age of the oldest wait."});

	write_counter(out, reports, offsetof(ScopeStats, acquired),
				  (Family){"acquired_total", "Locks acquired."});
	for (int i = 0; i < COUNTED_OUTCOMES; i++)
		write_counter(out, reports,
					  offsetof(ScopeStats, outcomes) + i * sizeof(int64),
					  outcome_families[i]);

	write_histogram(out, reports, offsetof(ScopeStats, wait),
					(Family){"wait_seconds",
							 "Finished waits, failed ones too."});
	write_histogram(out, reports, offsetof(ScopeStats, hold),
					(Family){"hold_seconds", "Finished holds."});

	write_gauges(out, lease_reports(own_schema(fcinfo)),
				 offsetof(ScopeReport, holding),
				 (Family){"leases", "Live leases."},
				 (Family){"oldest_lease_seconds", "Age of the oldest lease."});

	write_jobs(out);

	write_server_gauge(out, (Family){"scopes_used", "Scopes with statistics."},
					   usage.scopes);
	write_server_gauge(out, (Family){"scope_capacity", "Room for scopes."},
					   STATS_CAPACITY);
	write_server_gauge(out,
					   (Family){"lock_budget_used",
								"Locks drawn from the budget."},
					   budget_used());
	write_server_gauge(out, (Family){"lock_budget", "Locks in the budget."},
					   budget_limit());

	PG_RETURN_TEXT_P(cstring_to_text_with_len(out->data, out->len));
}
