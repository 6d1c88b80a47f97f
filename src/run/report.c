/*
 * report.c
 *		Read the server's results, and pass on its errors and notices.
 */
#include <err.h>
#include <stdio.h>
#include <string.h>

#include "run.h"

/* While reports are held, the last is kept.  It tells why a connection ended. */
static bool held;
static char last[2048];

/* A field of an error or a notice, or "". */
const char *
result_field(const PGresult *result, int code)
{
	const char *value = PQresultErrorField(result, code);

	return value ? value : "";
}

bool
failed_with(const PGresult *result, const char *sqlstate)
{
	return strncmp(result_field(result, PG_DIAG_SQLSTATE), sqlstate,
				   strlen(sqlstate)) == 0;
}

bool
succeeded(const PGresult *result)
{
	return PQresultStatus(result) == PGRES_COMMAND_OK ||
		   PQresultStatus(result) == PGRES_TUPLES_OK;
}

/* A command says yes by succeeding, and a query by neither false nor NULL. */
bool
said_yes(const PGresult *result)
{
	return PQresultStatus(result) == PGRES_COMMAND_OK ||
		   (PQntuples(result) == 1 && !strchr("f", *PQgetvalue(result, 0, 0)));
}

/* The server's hints are left out, since they are for callers of the SQL. */
void
report(const PGresult *result)
{
	const char *message = result_field(result, PG_DIAG_MESSAGE_PRIMARY);
	const char *detail = result_field(result, PG_DIAG_MESSAGE_DETAIL);

	if (held && *message)
		snprintf(last, sizeof(last), "%s%s%s", message, *detail ? ": " : "",
				 detail);
	else if (*message)
		warnx("%s%s%s", message, *detail ? "\ndbcoord-run: " : "", detail);
	else if (!held) /* libpq's own, which ends in a newline */
		fprintf(stderr, "dbcoord-run: %s", PQresultErrorMessage(result));
}

/* Hold them for as long as a write to a full stderr would stop the heartbeat. */
void
hold_reports(bool hold)
{
	if (held && *last)
		warnx("%s", last);
	held = hold;
}
