/*
 * lock.c
 *		Take, check and release a lock, a permit or a migration guard.
 *
 * A concurrent index build that sees our snapshot waits for our transaction.
 * If the build is the holder's command, the server cannot see that deadlock.
 *
 * On a direct connection the lock is the session's, and a procedure waits for
 * it with no snapshot.  Behind a pooler it is a transaction's, which pins the
 * server's connection.  There we wait in short transactions, and leave the pool
 * to others in between.  The one that gets the lock takes no further snapshot:
 * it proves that it still exists by rolling back to a savepoint.
 */
#include <err.h>
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>
#include <sysexits.h>

#include "run.h"

#define QUEUE_MS 250
#define PAUSE_MS 750

/* A release that waits for jobs says so every five seconds. */
#define JOBS_SILENCE_MS 15000

#define NAME "split_part($1, ':', 1), substr($1, strpos($1, ':') + 1)"
#define WITHIN                                                                 \
	", within => array_remove(ARRAY[$4, $5, $6, $7, $8, $9, $10, $11], NULL)"

typedef struct Kind
{
	const char *noun;
	const char *function; /* these lack the prefix of all names */
	const char *procedure;
	const char *arguments;
	const char *check;
	const char *release;
} Kind;

static const Kind *
kind_of(const Options *options)
{
	static const Kind kinds[] = {
		{"lock", "lock", "lock_acquire", NAME WITHIN, "held(" NAME ")",
		 "unlock_all() = 1"},
		{"lock", "lock", "lock_acquire", NAME WITHIN ", mode => 'shared'",
		 "held(" NAME ", 'shared')", "unlock_all() = 1"},
		{"a permit of", "semaphore_acquire", "permit_acquire",
		 NAME ", $2::integer" WITHIN, "semaphore_held(" NAME ")",
		 "unlock_all() = 1"},
		{"migration guard", "migrate_guard", "migrate_acquire", "$1",
		 "held('dbcoord.migrate', $1)", "migrate_release($1)"}};

	return &kinds[options->guard ? 3 : options->permits ? 2 : options->shared];
}

/* Only an error says who is in the way, so the first and last requests raise. */
static PGresult *
request(const Options *options, bool first, int64_t left_ms)
{
	const Kind *kind = kind_of(options);
	int64_t queue_ms = first ? 0 : MIN(left_ms, QUEUE_MS);

	/* The guard's procedure names the holder by itself, in notices. */
	if (!pooled && (!first || options->guard))
		send_query(options, "CALL %s.coord_%s(%s, timeout_ms => %" PRId64 ")",
				   schema, kind->procedure, kind->arguments,
				   options->timeout_ms == NO_TIMEOUT ? NO_TIMEOUT : left_ms);
	else
		send_query(options,
				   "SELECT %s.coord_%s%s(%s, timeout_ms => %" PRId64
				   ", session => %s)",
				   schema, queue_ms > 0 ? "try_" : "", kind->function,
				   kind->arguments, queue_ms, pooled ? "false" : "true");
	return await_answer(options);
}

/* Returns false if an index build has come to wait for this transaction. */
static bool
begin_holding(const Options *options)
{
	session_configure(options, false); /* a guard brings settings of its own */
	pacing_begin(options);
	return !pooled ||
		   execute(options,
				   "SAVEPOINT held; SELECT NOT EXISTS (SELECT FROM pg_locks"
				   " WHERE locktype = 'virtualxid' AND NOT granted"
				   " AND pg_backend_pid() = ANY (pg_blocking_pids(pid)))");
}

/* Take the lock, or exit.  "begin" may stand in for session_configure. */
void
lock_acquire(const Options *options, void (*begin)(const Options *))
{
	int64_t deadline = deadline_after(options->timeout_ms);

	for (bool first = true;; first = false)
	{
		int64_t left_ms;
		PGresult *result;
		bool refused, taken, last;

		if (first || pooled)
			begin ? begin(options) : session_configure(options, pooled);
		if (!first && pooled) /* or a guard would name its holder each time */
			execute(options, "SET LOCAL client_min_messages = warning");

		left_ms = MAX(0, deadline - now_ms());
		result = request(options, first, left_ms);
		refused =
			strstr(result_field(result, PG_DIAG_CONSTRAINT_NAME), "_timeout");
		taken = !refused && said_yes(checked(options, result));
		last = !first || left_ms == 0 || (options->guard && !pooled);
		if (refused && !options->quiet)
		{
			warnx("%s %s \"%s\"", last ? "gave up on" : "waiting for",
				  kind_of(options)->noun, options->name);
			warnx("%s", result_field(result, PG_DIAG_MESSAGE_DETAIL));
		}
		PQclear(result);

		if (taken && begin_holding(options))
			return;
		if (pooled)
			execute(options, "ROLLBACK");
		if (refused && last)
			connection_exit(EX_TEMPFAIL);
		if (!first)
			poll_until(NULL, 0, MIN(deadline, now_ms() + PAUSE_MS));
	}
}

/* The answer says yes if the lock is still ours.  ROLLBACK TO takes no snapshot. */
void
lock_send_check(const Options *options)
{
	if (pooled)
		send_query(NULL, "ROLLBACK TO held");
	else
		send_query(options, "SELECT %s.coord_%s", schema,
				   kind_of(options)->check);
}

/*
 * With dbcoord.guard set, the release of a session guard waits for the command's
 * jobs.  Behind a pooler we add such a guard to ours, for this one statement.
 */
static bool
release_after_jobs(const Options *options, int *status)
{
	PGresult *result;
	bool released;

	notice_patience_ms = JOBS_SILENCE_MS;
	send_query(
		options,
		"SELECT %1$s.coord_migrate_release(set_config('dbcoord.guard', $1, true))"
		" WHERE set_config('client_min_messages', 'notice', true) <> ''"
		" AND CASE WHEN %2$s THEN %1$s.coord_migrate_guard($1, 0) ELSE true END",
		schema, pooled ? "true" : "false");
	result = connection_await(JOBS_SILENCE_MS +
							  SILENCE_BEATS * options->heartbeat_ms);
	released = said_yes(result);
	if (result && !succeeded(result))
	{
		report(result);
		if (*result_field(result, PG_DIAG_MESSAGE_HINT))
			warnx("%s", result_field(result, PG_DIAG_MESSAGE_HINT));
		released = PQstatus(conn) == CONNECTION_OK;
		*status = *status != 0 ? *status : EX_UNAVAILABLE;
	}
	PQclear(result);
	return released;
}

/*
 * Returns whether the lock was still ours.  Disconnecting alone would free it
 * too, but perhaps only after we have exited and the next run has asked.
 */
bool
lock_release(const Options *options, int *status)
{
	if (options->guard && edition == EXTENSION)
	{
		lock_send_check(options);
		if (!await_proof(options) || !release_after_jobs(options, status))
			return false;
		if (!pooled)
			return true;
	}

	if (pooled)
		send_query(NULL, "ROLLBACK TO held; COMMIT");
	else
		send_query(options, "SELECT %s.coord_%s", schema,
				   kind_of(options)->release);
	return await_proof(options);
}
