/*
 * report.c
 *	  Telling users who has the lock that they want.
 *
 * Messages name only locks that the caller named.  Of other connections they
 * give what pg_stat_activity shows to everyone, and never an id or a query.
 */
#include "postgres.h"

#include "lib/stringinfo.h"
#include "miscadmin.h"

#include "base/compat.h"
#include "base/config.h"
#include "core/report.h"
#include "server/activity.h"

#define ALL_MODES (~(LOCKMASK) 0)

static void
append_process(StringInfo text, const LOCKTAG *tag, const Blocker *blocker)
{
	Roster *roster = roster_read();
	const Activity *activity = roster_find(roster, blocker->pid);
	TimestampTz now = GetCurrentTimestamp();
	Posting posting;

	appendStringInfo(text, "process %d", blocker->pid);
	if (activity != NULL && activity->application[0] != '\0')
		appendStringInfo(text, " (application \"%s\")", activity->application);

	if (!blocker->holds)
		return;
	if (board_find(blocker->pid, tag, ALL_MODES, &posting) && posting.count > 0)
		appendStringInfo(text, " for %s",
						 duration_text(duration_between(posting.since, now)));
	else if (tag->locktag_type != LOCKTAG_ADVISORY && activity != NULL &&
			 activity->xact_start != 0 && may_see_role(activity->role))
		appendStringInfo(text, " in a transaction that began %s ago",
						 duration_text(
							 duration_between(activity->xact_start, now)));
}

/* A phrase such as: held by process 42 (application "api") for 3.1 s */
char *
describe_blockers(const LOCKTAG *tag, List *blockers)
{
	const Blocker *first;
	StringInfoData text;
	int others = 0;

	if (blockers == NIL)
		return pstrdup("no longer held");

	first = linitial(blockers);
	initStringInfo(&text);
	appendStringInfoString(&text,
						   first->holds ? "held by " : "promised first to ");
	if (first->pid == 0)
		appendStringInfo(&text, "prepared transaction %u", first->xid);
	else
		append_process(&text, tag, first);

	for (int i = 1; i < list_length(blockers); i++)
		others += ((Blocker *) list_nth(blockers, i))->holds;
	if (others > 0)
		appendStringInfo(&text, ", and by %d more", others);
	return text.data;
}

/* The same for the lock that ended an episode.  A busy one has not looked. */
char *
describe_refusal(const Episode *episode)
{
	const Waiter *waiter = &episode->waiter;
	List *blockers = episode->blockers;

	if (blockers == NIL)
		blockers = lockmgr_blockers(&waiter->tag, waiter->mode, MyProc);
	return describe_blockers(&waiter->tag, blockers);
}

/* The lock that was asked for and, if it is another, the one in the way. */
static char *
describe_subject(const Request *request)
{
	const LockStep *blocked = &request->steps[request->ngranted];
	const LockStep *asked = blocked;

	while (asked->escort)
		asked++;
	if (asked == blocked)
		return name_quoted(&asked->name);
	if (scope_is_reserved(blocked->name.scope))
		return psprintf("%s with legacy key %.*s", name_quoted(&asked->name),
						blocked->name.id.len, blocked->name.id.data);
	return psprintf("%s within %s", name_quoted(&asked->name),
					name_quoted(&blocked->name));
}

/* Raise the 55P03 of a request whose escorts come first. */
void
report_not_acquired(const Request *request, Outcome outcome)
{
	const Episode *episode = &request->episode;
	const char *subject = describe_subject(request);
	const char *detail =
		psprintf("Lock %s is %s.", label_quoted(&episode->waiter.label),
				 describe_refusal(episode));

	if (outcome == OUTCOME_REJECTED)
		ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
				errmsg("could not lock %s: too many are waiting", subject),
				errdetail_internal("%s", detail),
				errhint("Nothing was taken; try again later. The limit is %s.",
						episode->admission == LOCK_QUEUE_FULL
							? "max_waiters in coord_policy"
							: "dbcoord.max_waiters"),
				errreason("coord_queue_full"));

	ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			outcome == OUTCOME_BUSY
				? errmsg("could not lock %s without waiting", subject)
				: errmsg("could not lock %s: timed out after %s", subject,
						 duration_text(request->timeout)),
			errdetail_internal("%s", detail),
			errhint("Nothing was taken; try again."),
			errreason("coord_lock_timeout"));
}

/* Explain why this connection has no session hold to release. */
void
warn_not_released(const char *what, const LOCKTAG *tag, LOCKMODE mode)
{
	const Hold *bound = holds_find(tag, mode, false);
	List *holders = lockmgr_holders(tag, MODE_EXCLUSIVE);
	const char *why;

	if (bound != NULL && bound->claims > 0)
		why = "held by this connection until its transaction ends";
	else if (lock_held_by_me(tag, mode))
		why = "held by this connection, but was not taken by that name";
	else if (lockmgr_held_in_any_mode(tag))
		why = "held by this connection in another mode";
	else if (holders != NIL)
		why = describe_blockers(tag, holders);
	else
		why = "not held by anyone";

	ereport(
		WARNING, errcode(ERRCODE_WARNING),
		errmsg("%s was not released: it is %s", what, why),
		holders != NIL && !lockmgr_held_in_any_mode(tag)
			? errhint(
				  "A session lock must be released on the connection that took it. A pooler may have changed the connection.")
			: 0);
}
