/*
 * session.c
 *		dbcoord-run's connection, and the lock that it holds.
 *
 * Whatever the user wrote reaches the server as a bound parameter.
 */
#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sysexits.h>

#include "run.h"

/* Under the 3 s lock_timeout that migrations often have; see acquire_lock(). */
#define WAIT_SLICE_MS 2000
#define REPORT_INTERVAL_MS 30000

static PGconn *conn;
static char *schema; /* the extension's, quoted */
static bool quiet;

/* A field of an error or a notice, or "". */
static const char *
field(const PGresult *result, int code)
{
	const char *value = PQresultErrorField(result, code);

	return value ? value : "";
}

/* libpq's messages end in a newline already. */
static void
report_connection_error(void)
{
	fprintf(stderr, "dbcoord-run: %s", PQerrorMessage(conn));
}

/* Print what the server said.  Its hints are for callers of the SQL. */
static void
report(const PGresult *result)
{
	const char *message = field(result, PG_DIAG_MESSAGE_PRIMARY);
	const char *detail = field(result, PG_DIAG_MESSAGE_DETAIL);

	if (*message)
		warnx("%s", message);
	else
		report_connection_error();
	if (*detail)
		warnx("%s", detail);
}

/* The reason why the server ends an idle connection also arrives here. */
static void
receive_notice(void *arg, const PGresult *notice)
{
	const char *severity = field(notice, PG_DIAG_SEVERITY_NONLOCALIZED);

	if (!quiet || strcmp(severity, "NOTICE") != 0)
		report(notice);
}

static bool
succeeded(const PGresult *result)
{
	return PQresultStatus(result) == PGRES_COMMAND_OK ||
		   PQresultStatus(result) == PGRES_TUPLES_OK;
}

static bool
returned_true(const PGresult *result)
{
	return PQntuples(result) == 1 && *PQgetvalue(result, 0, 0) == 't';
}

static _Noreturn void
fail(const PGresult *result)
{
	const char *sqlstate = field(result, PG_DIAG_SQLSTATE);
	int status = EX_UNAVAILABLE;

	if (strcmp(sqlstate, "55P03") == 0 || strcmp(sqlstate, "40P01") == 0)
		status = EX_TEMPFAIL; /* lock not available, deadlock */
	else if (strncmp(sqlstate, "22", 2) == 0 || strcmp(sqlstate, "54000") == 0)
		status = EX_USAGE; /* a name is bad, or too long */

	if (!quiet || status != EX_TEMPFAIL)
		report(result);
	PQfinish(conn);
	exit(status);
}

static PGresult *
checked(PGresult *result)
{
	if (!succeeded(result))
		fail(result);
	return result;
}

/* Run "VERB schema.routine". */
static PGresult *
call(const char *verb, const char *routine, int nparams,
	 const char *const *params)
{
	char *sql;
	PGresult *result;

	if (asprintf(&sql, "%s %s.%s", verb, schema, routine) < 0)
		errx(EX_OSERR, "out of memory");
	result = PQexecParams(conn, sql, nparams, NULL, params, NULL, NULL, 0);
	free(sql);
	return result;
}

/*
 * When the network fails, we must end the command before the server gives its
 * lock to another.  We notice in 20 s and kill within 10 s more; the server
 * waits for 60 s (see configure_session).
 *
 * The encoding does not follow the locale, or a name would mean one lock at a
 * terminal and another under cron.
 */
static void
open_connection(const char *dbname)
{
	const char *encoding = getenv("PGCLIENTENCODING") ? NULL : "UTF8";

	/* dbname comes last, so that a connection string overrides the rest. */
	const char *const settings[][2] = {
		{"fallback_application_name", "dbcoord-run"},
		{"client_encoding", encoding},
		{"keepalives_idle", "5"},
		{"keepalives_interval", "5"},
		{"keepalives_count", "3"},
		{"tcp_user_timeout", "20000"},
		{"dbname", dbname},
	};
	const char *keywords[lengthof(settings) + 1] = {NULL};
	const char *values[lengthof(settings) + 1] = {NULL};

	for (size_t i = 0; i < lengthof(settings); i++)
	{
		keywords[i] = settings[i][0];
		values[i] = settings[i][1];
	}

	conn = PQconnectdbParams(keywords, values, true);
	if (PQstatus(conn) != CONNECTION_OK)
	{
		report_connection_error();
		PQfinish(conn);
		exit(EX_UNAVAILABLE);
	}
	PQsetNoticeReceiver(conn, receive_notice, NULL);
}

/*
 * Timeouts that were set for a role or a database must cut neither the wait
 * nor the hold.  Connection checks take us out of the queue if we are killed.
 */
static void
configure_session(void)
{
	if (PQserverVersion(conn) >= 170000)
		PQclear(checked(PQexec(conn, "SET transaction_timeout = 0")));
	PQclear(checked(PQexec(conn, "SET statement_timeout = 0;"
								 "SET lock_timeout = 0;"
								 "SET idle_session_timeout = 0;"
								 "SET client_connection_check_interval = '1s';"
								 "SET tcp_keepalives_idle = 30;"
								 "SET tcp_keepalives_interval = 10;"
								 "SET tcp_keepalives_count = 3;"
								 "SET tcp_user_timeout = '60s';"
								 "SET search_path = pg_catalog")));
}

static void
find_extension(void)
{
	PGresult *result = checked(
		PQexec(conn, "SELECT extnamespace::regnamespace FROM pg_extension"
					 " WHERE extname = 'dbcoord'"));

	if (PQntuples(result) == 0)
	{
		warnx("database \"%s\" needs CREATE EXTENSION dbcoord", PQdb(conn));
		PQfinish(conn);
		exit(EX_UNAVAILABLE);
	}
	schema = strdup(PQgetvalue(result, 0, 0));
	if (!schema)
		errx(EX_OSERR, "out of memory");
	PQclear(result);
}

/* The procedure waits with no snapshot, and names the holder in notices. */
static void
acquire_guard(const Options *options)
{
	char timeout[32];
	const char *params[] = {options->guard, timeout};

	snprintf(timeout, sizeof(timeout), "%" PRId64, options->timeout_ms);
	PQclear(checked(call("CALL", "coord_migrate_acquire($1, $2)",
						 lengthof(params), params)));
}

#define LOCK_ARGUMENTS                                                         \
	"(split_part($1, ':', 1), substr($1, strpos($1, ':') + 1), $2, $3, true,"  \
	" array_remove(ARRAY[$4, $5, $6, $7, $8, $9, $10, $11], NULL))"

static PGresult *
request_lock(const Options *options, int64_t timeout_ms, bool or_raise)
{
	char timeout[32];
	const char *params[3 + MAX_WITHIN] = {options->lock, timeout,
										  options->shared ? "shared"
														  : "exclusive"};

	snprintf(timeout, sizeof(timeout), "%" PRId64, timeout_ms);
	memcpy(&params[3], options->within, sizeof(options->within));
	return call("SELECT",
				or_raise ? "coord_lock" LOCK_ARGUMENTS
						 : "coord_try_lock" LOCK_ARGUMENTS,
				lengthof(params), params);
}

/*
 * Ask without waiting.  Only the server's error can say who is in the way, so
 * this is the form that raises.
 */
static bool
lock_or_name_holder(const Options *options, bool last_try)
{
	PGresult *result = request_lock(options, 0, true);
	bool granted = succeeded(result);

	if (!granted && strcmp(field(result, PG_DIAG_SQLSTATE), "55P03") != 0)
		fail(result);
	if (!granted && !quiet)
	{
		warnx(last_try ? "gave up on lock \"%s\"" : "waiting for lock \"%s\"",
			  options->lock);
		warnx("%s", field(result, PG_DIAG_MESSAGE_DETAIL));
	}
	PQclear(result);
	return granted;
}

/* Wait in the lock's queue, in slices, until the given time. */
static bool
lock_by(const Options *options, int64_t deadline)
{
	bool or_raise = false;
	bool granted = false;
	int64_t start;

	while (!granted && (start = now_ms()) < deadline)
	{
		int64_t slice = MIN(deadline - start, WAIT_SLICE_MS);
		PGresult *result = request_lock(options, slice, or_raise);
		const char *reason = field(result, PG_DIAG_CONSTRAINT_NAME);

		if (strcmp(reason, "coord_lock_timeout") != 0)
			granted = returned_true(checked(result));
		PQclear(result);

		/* An early "false" means a full queue: have the server say so. */
		or_raise = now_ms() - start < slice / 2;
	}
	return granted;
}

/*
 * A SELECT keeps its snapshot while it waits.  If the holder's command builds
 * an index concurrently it waits for that snapshot, and since it does so on
 * another connection, the server would never see the deadlock.  So we wait in
 * slices, each a transaction of its own, at the price of our place in the
 * queue.  Nor does a long wait hold back VACUUM that way.
 */
static void
acquire_lock(const Options *options)
{
	int64_t deadline = options->timeout_ms == NO_TIMEOUT
						   ? INT64_MAX
						   : now_ms() + options->timeout_ms;

	for (;;)
	{
		bool last_try = now_ms() >= deadline;

		if (lock_or_name_holder(options, last_try))
			return;
		if (last_try)
			break;
		if (lock_by(options, MIN(deadline, now_ms() + REPORT_INTERVAL_MS)))
			return;
	}
	PQfinish(conn);
	exit(EX_TEMPFAIL);
}

/* Connect and take the lock or the guard, or exit. */
void
session_acquire(const Options *options)
{
	quiet = options->quiet;
	open_connection(options->dbname);
	configure_session();
	find_extension();
	if (options->guard)
		acquire_guard(options);
	else
		acquire_lock(options);
}

/* libpq opens it close-on-exec, so the command does not inherit it. */
int
session_socket(void)
{
	return PQsocket(conn);
}

/*
 * Call this when the socket is readable.  It prints nothing: were stderr a full
 * pipe, the command would run on without the lock while we blocked.
 */
bool
session_is_alive(void)
{
	return PQconsumeInput(conn);
}

/* Print what the server has said meanwhile. */
void
session_report_notices(void)
{
	(void) PQisBusy(conn); /* parses the input, which delivers them */
}

/*
 * Returns whether the lock was still ours.  Disconnecting alone would free it
 * too, but perhaps only after we have exited and the next run has asked.
 */
bool
session_release(const Options *options)
{
	PGresult *result =
		options->guard
			? call("SELECT", "coord_migrate_release($1)", 1, &options->guard)
			: call("SELECT", "coord_unlock_all() = 1", 0, NULL);
	bool was_held = returned_true(result);

	if (!succeeded(result))
		report(result);
	if (!was_held)
		warnx("the lock may have been lost before the command ended");
	PQclear(result);
	PQfinish(conn);
	return was_held;
}
