/*
 * pacing.c
 *		Settings for the command's own connections, and what came of them.
 *
 * They travel in PGOPTIONS.  local_preload_libraries needs no privilege, and
 * finds the library through the link that is installed in $libdir/plugins.  One
 * of them names a log on the server, which we open with the lock.  For a check,
 * the database hands that setting to every connection, whatever its driver.
 */
#include <ctype.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <sysexits.h>

#include "run.h"

/* What a guard would set, had the command's connection taken it. */
#define GUARD_SETTINGS                                                         \
	" -c lock_timeout=3s -c statement_timeout=0 -c idle_session_timeout=0"     \
	" -c client_connection_check_interval=1s"

static PGresult *opened; /* has the log's name */

static bool
is_wanted(const Options *options)
{
	return !options->no_pacing &&
		   (options->ddl_setting || (options->guard && edition != UNPACED));
}

/* A pooler may refuse a connection for its options, so there they take a flag. */
static bool
is_given(const Options *options)
{
	return is_wanted(options) && (!pooled || options->ddl_setting);
}

/* The advisory lock has coord_cover tell us of DDL that lacks the settings. */
void
pacing_begin(const Options *options)
{
	if (options->check && (edition != EXTENSION || pooled))
		errx(
			EX_UNAVAILABLE,
			"--check needs a direct connection to a database with the extension, at 1.2 or later");
	if (edition != EXTENSION || !(is_wanted(options) || options->check))
		return;
	send_query(
		NULL,
		"SELECT run, pg_advisory%2$s_lock_shared(1684169586, 1),"
		" %3$d > 0 AND %1$s.coord_run_preload(run) FROM %1$s.coord_run_open(%3$d, %4$s) AS run",
		schema, pooled ? "_xact" : "", options->check,
		options->check ? "(SELECT (max(oid)::bigint + 1)::oid FROM pg_class)"
					   : "0");
	opened = checked(options, await_answer(options));
}

void
pacing_export(const Options *options)
{
	const char *inherited = getenv("PGOPTIONS");
	char *value;
	size_t size;
	FILE *out;

	if (!is_given(options))
		return;
	if (!(out = open_memstream(&value, &size)))
		must(-1, "open_memstream");

	fprintf(out, "-c local_preload_libraries=dbcoord -c %s=on" GUARD_SETTINGS,
			options->ddl_setting ? options->ddl_setting : "dbcoord.pace_ddl");
	if (PQserverVersion(conn) >= 170000)
		fputs(" -c transaction_timeout=0", out);
	if (opened)
		fprintf(out, " -c dbcoord.run=%s", PQgetvalue(opened, 0, 0));
	if (opened && options->guard)
	{
		fputs(" -c dbcoord.guard=", out);
		for (const char *c = options->name; *c; c++)
			fprintf(out,
					isspace((unsigned char) *c) || *c == '\\' ? "\\%c" : "%c",
					*c);
	}

	/* The last value of a setting wins, so the user's go last. */
	if (inherited)
		fprintf(out, " %s", inherited);
	must(fclose(out), "fclose");
	must(setenv("PGOPTIONS", value, 1), "setenv");
	free(value);
}

/*
 * Say what the log holds, and settle the exit status.  Returns whether the
 * connection is still of use.
 */
bool
pacing_end(const Options *options, int *status)
{
	PGresult *result;

	if (!opened)
		return true;
	if (options->check)
		send_query(
			NULL,
			"SELECT *, %1$s.coord_run_preload(NULL) FROM %1$s.coord_run_check(%1$s.coord_run_close())",
			schema);
	else
		send_query(NULL,
				   "SELECT * FROM %1$s.coord_run_report(%1$s.coord_run_close(),"
				   " '%2$d', '%3$d', '%4$d')",
				   schema, *status != EXIT_SUCCESS, is_given(options), pooled);
	result = connection_await(SILENCE_BEATS * options->heartbeat_ms);
	if (result && !succeeded(result))
		report(result);
	if (!succeeded(result))
		return false;

	if (*PQgetvalue(result, 0, 1))
		warnx("%s", PQgetvalue(result, 0, 1));
	if (options->report)
	{
		must(fputs(PQgetvalue(result, 0, 2), options->report),
			 "writing the report");
		must(fclose(options->report), "writing the report");
	}
	if (*status == EXIT_SUCCESS)
		*status = atoi(PQgetvalue(result, 0, 0));
	PQclear(result);
	return true;
}
