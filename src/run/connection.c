/*
 * connection.c
 *		dbcoord-run's connection, and queries that never block.
 *
 * One query is under way at a time.  A pooler keeps a connection open when the
 * server behind it is gone, so no wait may rely on TCP to end it.
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sysexits.h>

#include "run.h"

#define TEXTOID 25

PGconn *conn;
int64_t notice_patience_ms; /* how long after a notice an answer may take */
static int64_t noticed_at;
static bool quiet;
static bool awaiting_answer;
static PGresult *answer; /* as much of it as has come */

/* The reason why the server ends an idle connection also arrives here. */
static void
receive_notice(void *arg, const PGresult *notice)
{
	const char *severity = result_field(notice, PG_DIAG_SEVERITY_NONLOCALIZED);

	noticed_at = now_ms();
	if (!quiet || strcmp(severity, "NOTICE") != 0)
		report(notice);
}

/*
 * The TCP settings end a wait for the lock if the network fails.  The command's
 * safety does not depend on them, so a connection string may override them.
 * connect_timeout moves on from a host that accepts and then says nothing.
 *
 * The encoding does not follow the locale, or a name would mean one lock at a
 * terminal and another under cron.
 */
void
connection_open(const Options *options, bool primary_only)
{
	char beat_s[16];
	char silence_s[16];
	char silence_ms[16];

	/* Each overrides those before it, and NULL has no effect. */
	const char *const settings[][2] = {
		{"fallback_application_name", "dbcoord-run"},
		{"client_encoding", getenv("PGCLIENTENCODING") ? NULL : "UTF8"},
		{"connect_timeout", getenv("PGCONNECT_TIMEOUT") ? NULL : silence_s},
		{"keepalives_idle", beat_s},
		{"keepalives_interval", beat_s},
		{"keepalives_count", "3"},
		{"tcp_user_timeout", silence_ms},
		{"dbname", options->dbname},
		{"target_session_attrs", primary_only ? "primary" : NULL},
	};
	const char *keywords[lengthof(settings) + 1] = {NULL};
	const char *values[lengthof(settings) + 1] = {NULL};
	int silence = beats_in_seconds(options, SILENCE_BEATS);

	snprintf(beat_s, sizeof(beat_s), "%d", beats_in_seconds(options, 1));
	snprintf(silence_s, sizeof(silence_s), "%d", silence);
	snprintf(silence_ms, sizeof(silence_ms), "%d", silence * 1000);
	for (size_t i = 0; i < lengthof(settings); i++)
	{
		keywords[i] = settings[i][0];
		values[i] = settings[i][1];
	}

	/* libpq opens it close-on-exec, so the command does not inherit it. */
	conn = PQconnectdbParams(keywords, values, true);
	if (PQstatus(conn) != CONNECTION_OK || PQsetnonblocking(conn, true) != 0)
	{
		fprintf(stderr, "dbcoord-run: %s", PQerrorMessage(conn));
		connection_exit(EX_UNAVAILABLE);
	}
	quiet = options->quiet;
	PQsetNoticeReceiver(conn, receive_notice, NULL);
}

_Noreturn void
connection_exit(int status)
{
	PQfinish(conn);
	exit(status);
}

static PGresult *
libpq_error(void)
{
	PGresult *result = PQmakeEmptyPGresult(conn, PGRES_FATAL_ERROR);

	if (!result)
		errx(EX_OSERR, "out of memory");
	return result;
}

/*
 * What the user wrote is bound as text: $1 is the name, $2 --permits, $3 --every
 * and the rest --within.  With no parameters, sql may be several statements.
 */
void
connection_send(const char *sql, const Options *parameters)
{
	const Options *bound = parameters ? parameters : &(Options){0};
	const char *values[3 + MAX_WITHIN] = {bound->name, bound->permits,
										  bound->every};
	Oid types[lengthof(values)];

	memcpy(&values[3], bound->within, sizeof(bound->within));
	for (size_t i = 0; i < lengthof(types); i++)
		types[i] = TEXTOID;
	awaiting_answer = true;
	if (!(parameters ? PQsendQueryParams(conn, sql, lengthof(values), types,
										 values, NULL, NULL, 0)
					 : PQsendQuery(conn, sql)))
		answer = libpq_error();
}

/* What to sleep on before the next connection_receive(). */
struct pollfd
connection_pollfd(void)
{
	short events = PQflush(conn) > 0 ? POLLIN | POLLOUT : POLLIN;

	return (struct pollfd){PQsocket(conn), events, 0};
}

/*
 * Take in what has arrived, even if nothing was asked.  Once a query's answer
 * is complete, returns its first error or else its last result.
 */
PGresult *
connection_receive(void)
{
	PGresult *result;

	if (!PQconsumeInput(conn) && awaiting_answer && !answer)
		answer = libpq_error();

	/* PQisBusy() parses the input, which delivers the notices. */
	while (!PQisBusy(conn) && (result = PQgetResult(conn)))
	{
		bool have_error = *result_field(answer, PG_DIAG_SQLSTATE) != '\0';

		PQclear(have_error ? result : answer);
		if (!have_error)
			answer = result;
	}
	if (!awaiting_answer || (PQisBusy(conn) && PQstatus(conn) == CONNECTION_OK))
		return NULL;

	result = answer;
	answer = NULL;
	awaiting_answer = false;
	return result;
}

/* Wait for the answer.  Returns NULL, having said so, if none comes in time. */
PGresult *
connection_await(int64_t timeout_ms)
{
	int64_t deadline = deadline_after(timeout_ms);
	PGresult *result;

	while (!(result = connection_receive()))
	{
		struct pollfd ready = connection_pollfd();

		deadline = MAX(deadline, noticed_at + notice_patience_ms);
		if (now_ms() >= deadline)
		{
			warnx("the server does not answer");
			break;
		}
		if (PQstatus(conn) == CONNECTION_OK)
			poll_until(&ready, 1, deadline);
	}
	return result;
}
