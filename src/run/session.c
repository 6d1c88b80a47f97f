/*
 * session.c
 *		Find the primary and the extension, set the session up, and run queries.
 *
 * A pooler may lend the server's connection to another client whenever no
 * transaction is open, and may roll ours back if we die.  So behind one, all
 * that we set or take belongs to a transaction.  A pooler shows itself by the
 * process id that it makes up for cancel requests.
 */
#include <err.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sysexits.h>

#include "run.h"

bool pooled;
Edition edition;
const char *schema;

static bool primary_only;
static PGresult *database; /* kept to the end; its columns follow */

enum
{
	DATABASE_NAME,
	DATABASE_IS_STANDBY,
	DATABASE_PID,
	DATABASE_EDITION,
	DATABASE_SCHEMA /* NULL without either edition */
};

/* Without options, which are its parameters, it may be several statements. */
void
send_query(const Options *options, const char *format, ...)
{
	va_list arguments;
	char *sql;

	va_start(arguments, format);
	must(vasprintf(&sql, format, arguments), "vasprintf");
	va_end(arguments);
	connection_send(sql, options);
	free(sql);
}

/* The server keeps to --timeout.  In case it has fallen silent, so do we. */
PGresult *
await_answer(const Options *options)
{
	PGresult *result = connection_await(
		options->timeout_ms == NO_TIMEOUT
			? NO_TIMEOUT
			: options->timeout_ms + SILENCE_BEATS * options->heartbeat_ms);

	if (!result)
		connection_exit(EX_UNAVAILABLE);
	return result;
}

/* Returns the result, or exits if it is an error. */
PGresult *
checked(const Options *options, PGresult *result)
{
	int status = EX_UNAVAILABLE;

	if (succeeded(result))
		return result;

	if (failed_with(result, "55P03") || failed_with(result, "40P01"))
		status = EX_TEMPFAIL; /* lock not available, deadlock */
	else if (failed_with(result, "22") || failed_with(result, "54000"))
		status = EX_USAGE; /* a name is bad, or too long */

	if (!options->quiet || status != EX_TEMPFAIL)
		report(result);
	if (failed_with(result, "42883"))
		warnx("the database may need ALTER EXTENSION dbcoord UPDATE");
	connection_exit(status);
}

bool
await_yes(const Options *options)
{
	PGresult *result = checked(options, await_answer(options));
	bool yes = said_yes(result);

	PQclear(result);
	return yes;
}

/* The same within the heartbeat's limit, and a failure is a no. */
bool
await_proof(const Options *options)
{
	PGresult *result = connection_await(SILENCE_BEATS * options->heartbeat_ms);
	bool yes = said_yes(result);

	if (result && !succeeded(result))
		report(result);
	PQclear(result);
	return yes;
}

bool
execute(const Options *options, const char *sql)
{
	connection_send(sql, NULL);
	return await_yes(options);
}

/*
 * Timeouts that were set for a role or a database must cut neither the wait
 * nor the hold.  A serializable, deferrable heartbeat would wait for the
 * command's transactions.  Connection checks take us out of the queue if we
 * are killed.  The server gives up on a silent client after SERVER_BEATS.
 * Before 17 there is no transaction_timeout, and another fills its place.
 */
void
session_configure(const Options *options, bool begin)
{
	send_query(NULL,
			   "%1$s %2$s statement_timeout = 0; %2$s lock_timeout = 0;"
			   "%2$s idle_session_timeout = 0;"
			   "%2$s idle_in_transaction_session_timeout = 0;"
			   "%2$s default_transaction_isolation = 'read committed';"
			   "%2$s client_connection_check_interval = '1s';"
			   "%2$s tcp_keepalives_idle = %3$d;"
			   "%2$s tcp_keepalives_interval = %4$d;"
			   "%2$s tcp_keepalives_count = 3; %2$s tcp_user_timeout = '%5$ds';"
			   "%2$s search_path = pg_catalog; %2$s %6$s = 0",
			   begin ? "BEGIN ISOLATION LEVEL READ COMMITTED;" : "",
			   begin || pooled ? "SET LOCAL" : "SET",
			   beats_in_seconds(options, SERVER_BEATS / 2),
			   beats_in_seconds(options, SERVER_BEATS / 6),
			   beats_in_seconds(options, SERVER_BEATS),
			   PQserverVersion(conn) >= 170000 ? "transaction_timeout"
											   : "lock_timeout");
	await_yes(options);
}

/* Behind a pooler, change to a second connection, which may commit, or back. */
void
session_swap(const Options *options)
{
	static PGconn *other;
	PGconn *next = other;

	if (!pooled)
		return;
	other = conn;
	if (!(conn = next))
		connection_open(options, primary_only);
}

/* We call what we find, so a portable edition must be the database owner's. */
static void
connect_and_look(const Options *options)
{
	connection_open(options, primary_only);
	session_configure(options, true);
	send_query(
		NULL,
		"SELECT current_database(), pg_is_in_recovery(), pg_backend_pid(),"
		" CASE COALESCE(extversion, '1.0') WHEN '1.0' THEN 0 WHEN '1.1' THEN 1 ELSE 2 END,"
		" COALESCE(extnamespace, pronamespace)::regnamespace"
		" FROM (SELECT) AS one"
		" LEFT JOIN pg_extension ON extname = 'dbcoord'"
		" LEFT JOIN (pg_proc JOIN pg_database ON datname = current_database())"
		" ON proname = 'coord_portable_version'"
		" AND pg_has_role(proowner, datdba, 'MEMBER')");
	database = checked(options, await_answer(options));
	execute(options, "ROLLBACK");
}

void
session_open(const Options *options)
{
	/*
	 * The user's target_session_attrs has the first try, since "read-write"
	 * also passes over a primary that has been fenced.
	 */
	connect_and_look(options);
	if (*PQgetvalue(database, 0, DATABASE_IS_STANDBY) == 't')
	{
		PQclear(database);
		PQfinish(conn);
		primary_only = true;
		connect_and_look(options);
	}
	if (PQgetisnull(database, 0, DATABASE_SCHEMA))
	{
		warnx(
			"database \"%s\" needs CREATE EXTENSION dbcoord, or the portable edition",
			PQgetvalue(database, 0, DATABASE_NAME));
		connection_exit(EX_UNAVAILABLE);
	}
	schema = PQgetvalue(database, 0, DATABASE_SCHEMA);
	edition = atoi(PQgetvalue(database, 0, DATABASE_EDITION));
	pooled = atoi(PQgetvalue(database, 0, DATABASE_PID)) != PQbackendPID(conn);
}
