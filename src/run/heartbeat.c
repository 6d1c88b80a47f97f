/*
 * heartbeat.c
 *		Keep proving that the lock is ours while the command runs.
 *
 * An open connection proves nothing, since a pooler or a proxy may be all that
 * is left of it.  So once a heartbeat we ask the server whether this connection
 * holds the lock.
 *
 * A yes to a question sent at time T shows that the server heard from us at T
 * or later.  However the network fails after that, the server keeps the lock
 * until T + SERVER_BEATS.  With no newer proof, the command gets SIGTERM at
 * T + SILENCE_BEATS, and SIGKILL GRACE_BEATS later.  T is when we asked, not
 * when we were answered, because an answer can be held up on its way.
 */
#include <assert.h>
#include <err.h>
#include <sys/param.h>
#include <sysexits.h>

#include "run.h"

static_assert(SILENCE_BEATS + GRACE_BEATS < SERVER_BEATS,
			  "the command must be gone before the lock passes on");

static bool asking; /* is a question unanswered? */
static int64_t asked_at;
static int64_t proved_at;		 /* asked_at of the last yes */
static int64_t deadline = NEVER; /* for the next yes, once we have asked */

/*
 * Get a first proof, or exit.  The grant is none, since we cannot tell how long
 * it was on its way.
 */
void
heartbeat_start(const Options *options)
{
	hold_reports(true);
	asked_at = proved_at = now_ms();
	lock_send_check(options);
	if (await_proof(options))
		return;
	hold_reports(false);
	warnx("could not confirm the lock");
	connection_exit(EX_UNAVAILABLE);
}

/*
 * Read any answer, and ask again if it is time.  Returns NULL, or why the
 * command must end.  This neither blocks nor prints.
 */
const char *
heartbeat_check(const Options *options)
{
	int64_t now = now_ms();
	PGresult *result = connection_receive();

	if (result)
	{
		bool answered = succeeded(result) || failed_with(result, "25P01");
		bool held = said_yes(result);

		/* Of errors, only "no transaction" says anything about the lock. */
		if (!answered)
			report(result);
		PQclear(result);
		asking = false;
		if (answered && !held)
			return "this connection no longer holds the lock";
		if (held)
		{
			proved_at = asked_at;
			deadline = NEVER;
		}
	}

	if (PQstatus(conn) != CONNECTION_OK)
		return "lost the connection and the lock";
	if (now >= deadline)
		return "the server has stopped confirming the lock";

	if (!asking && now >= asked_at + options->heartbeat_ms)
	{
		/* If we were stopped, as by Ctrl-Z, the server gets time to answer. */
		if (deadline == NEVER)
			deadline = MAX(proved_at + SILENCE_BEATS * options->heartbeat_ms,
						   now + options->heartbeat_ms);
		asking = true;
		asked_at = now;
		lock_send_check(options);
	}
	return NULL;
}

/* When to call heartbeat_check() again, if the connection stays quiet. */
int64_t
heartbeat_due(const Options *options)
{
	/* Sending can be what finds it lost, and leaves no socket to wake us. */
	if (PQstatus(conn) != CONNECTION_OK)
		return 0;
	return asking ? deadline : MIN(deadline, asked_at + options->heartbeat_ms);
}

/* Returns whether the connection is free for another query. */
bool
heartbeat_stop(const Options *options)
{
	hold_reports(false);
	if (asking)
		(void) await_proof(options);
	return PQtransactionStatus(conn) != PQTRANS_ACTIVE;
}
