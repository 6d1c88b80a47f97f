/*
 * schedule.c
 *		--every: take the lock only if this period's run falls to us.
 *
 * The schedule has the lock's name.  We first try the claim and roll it back,
 * so that the other replicas need not wait out the run.  The real one is made
 * under the lock, and commits when the command has started.
 *
 * Two advisory locks go with the name.  A claim is made under the first, since
 * coord_due says false beside one that may yet roll back.  The second is a
 * place, which a run keeps while it waits and works, so that none pile up.
 */
#include <err.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sysexits.h>
#include <time.h>

#include "run.h"

/* Time for a replica that has the place to claim the period, or to fail. */
#define PLACE_WAIT_MS 2000
#define PLACE_PAUSE_MS 100

static int64_t place_deadline;

/* Seconds east of UTC.  Where cron has CRON_TZ, its entries go by that. */
static long
local_offset(time_t when)
{
	const char *zone = getenv("CRON_TZ");
	char *own = getenv("TZ");
	long offset;

	own = own ? strdup(own) : NULL;
	if (zone)
		must(setenv("TZ", zone, 1), "setenv");
	offset = localtime(&when)->tm_gmtoff;
	if (zone)
		must(own ? setenv("TZ", own, 1) : unsetenv("TZ"), "setenv");
	free(own);
	return offset;
}

/* Leaves the claim's transaction open.  The origin is coord_local_origin's. */
static void
claim_or_exit(const Options *options)
{
	PGresult *now;

	session_configure(options, true);
	send_query(options,
			   "SELECT pg_advisory_xact_lock(%s.coord_key('dbcoord.run', $1)),"
			   " date_part('epoch', clock_timestamp())::bigint",
			   schema);
	now = checked(options, await_answer(options));
	execute(options, "SAVEPOINT claim"); /* so that its lock is freed first */
	send_query(options,
			   "SELECT %s.coord_due($1, $3::interval,"
			   " timezone(interval '%ld s', timestamp '2000-01-01'))",
			   schema, local_offset(atoll(PQgetvalue(now, 0, 1))));
	PQclear(now);
	if (await_yes(options))
		return;

	execute(options, "ROLLBACK");
	if (!options->quiet)
		warnx("\"%s\" is not due: another run has this period of %s",
			  options->name, options->every);
	connection_exit(EXIT_SUCCESS);
}

/* There are as many places as the lock can have holders. */
static void
take_place(const Options *options)
{
	do
	{
		claim_or_exit(options);
		execute(options, "ROLLBACK");
		session_configure(options, pooled);
		send_query(
			options,
			"SELECT EXISTS (SELECT FROM"
			" generate_series(1, COALESCE($2::integer, %d)) AS n WHERE"
			" pg_try_advisory_%slock(%s.coord_key('dbcoord.run', $1) # n))",
			options->shared ? MAX_PERMITS : 1, pooled ? "xact_" : "", schema);
		if (await_yes(options))
			return;
		if (pooled)
			execute(options, "ROLLBACK");
		poll(NULL, 0, PLACE_PAUSE_MS);
	} while (now_ms() < place_deadline);
	if (!options->quiet)
		warnx("\"%s\" is due, but an earlier run has not ended", options->name);
	connection_exit(EX_TEMPFAIL);
}

void
schedule_acquire(const Options *options)
{
	place_deadline = now_ms() + MAX(options->timeout_ms, PLACE_WAIT_MS);
	lock_acquire(options, take_place);
	session_swap(options);
	claim_or_exit(options);
	session_swap(options);
}

/* End the claim's transaction, and return whether that worked. */
bool
schedule_settle(const Options *options, bool started)
{
	bool settled;

	session_swap(options);
	send_query(NULL, started ? "COMMIT" : "ROLLBACK");
	settled = await_proof(options);
	session_swap(options);
	return settled;
}
