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
#include "core/report.h"
#include "server/activity.h"

#define ALL_MODES (~(LOCKMASK) 0)

static void
append_process(StringInfo text, const LOCKTAG *tag, const Blocker *blocker)
{
	Activity found;
	const Activity *activity =
		activity_of(blocker->pid, &found) ? &found : NULL;
	TimestampTz now = GetCurrentTimestamp();
	LOCKTAG held =
		blocker->permit > 0 ? permit_tag(*tag, blocker->permit) : *tag;
	HoldInfo info;

	appendStringInfo(text, "process %d", blocker->pid);
	if (activity != NULL && activity->application[0] != '\0')
		appendStringInfo(text, " (application \"%s\")", activity->application);

	if (!blocker->holds)
		return;
	if (holdinfo_find(blocker->pid, &held, ALL_MODES, &info) && info.count > 0)
		appendStringInfo(text, " for %s",
						 duration_text(duration_between(info.since, now)));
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

/* The same for the lock that stopped a call.  A busy one has not yet looked. */
char *
describe_obstacle(const Contention *contention)
{
	const Waiter *waiter = &contention->waiter;
	List *blockers = contention->blockers;

	if (blockers == NIL)
		blockers = waiter_blockers(waiter);
	return describe_blockers(&waiter->tag, blockers);
}

static char *
refusal_message(const Contention *contention, Outcome outcome,
				const Refusal *words)
{
	switch (outcome)
	{
		case OUTCOME_BUSY:
			return psprintf("could not %s %s without waiting", words->verb,
							words->subject);
		case OUTCOME_REJECTED:
			return psprintf("could not %s %s: too many are waiting",
							words->verb, words->subject);
		case OUTCOME_YIELDED:
			return psprintf(
				"gave up waiting for %s after %s, because its holder is waiting for this connection",
				words->subject, duration_text(contention->duration));
		default:
			return psprintf("could not %s %s: timed out after %s", words->verb,
							words->subject, duration_text(words->timeout));
	}
}

/* The 55P03 of a call that has failed, and holds nothing. */
Complaint
word_refusal(const Contention *contention, Outcome outcome, Refusal words)
{
	if (words.obstacle == NULL)
		words.obstacle =
			psprintf("Lock %s", label_quoted(&contention->waiter.label));
	if (words.hint == NULL)
		words.hint = "Nothing was taken; try again.";
	if (words.reason == NULL)
		words.reason = "coord_lock_timeout";

	if (outcome == OUTCOME_REJECTED)
	{
		words.hint =
			psprintf("Nothing was taken; try again later. The limit is %s.",
					 contention->admission == LOCK_QUEUE_FULL
						 ? "max_waiters in coord_policy"
						 : "dbcoord.max_waiters");
		words.reason = "coord_queue_full";
	}

	return (Complaint){ERRCODE_LOCK_NOT_AVAILABLE,
					   refusal_message(contention, outcome, &words),
					   psprintf("%s is %s.", words.obstacle,
								describe_obstacle(contention)),
					   words.hint, words.reason};
}

void
report_refusal(const Contention *contention, Outcome outcome, Refusal words)
{
	report_complaint(ERROR, word_refusal(contention, outcome, words));
}

void
report_complaint(int level, Complaint complaint)
{
	ereport(level, errcode(complaint.sqlstate),
			errmsg_internal("%s", complaint.message),
			errdetail_internal("%s", complaint.detail),
			errhint("%s", complaint.hint), errreason(complaint.reason));
}

/* Put our words in the place of the server's, in an error that we have caused. */
void
reword_error(ErrorData *error, Complaint complaint)
{
	error->sqlerrcode = complaint.sqlstate;
	error->message = pstrdup(complaint.message);
	error->detail = pstrdup(complaint.detail);
	error->hint = pstrdup(complaint.hint);
	error->constraint_name = pstrdup(complaint.reason);
}

/* Explain why this connection has no session hold to release. */
void
warn_not_released(const char *what, const LOCKTAG *tag, LOCKMODE mode)
{
	const Hold *bound = holds_find(tag, mode, false);
	List *holders = lockmgr_holders(tag, MODE_EXCLUSIVE);
	const char *why;

	if (bound != NULL && bound->named > 0)
		why = "held by this connection until its transaction ends";
	else if (lock_held_by_me(tag, mode))
		why = "held by this connection, but was not taken by that name";
	else if (lockmgr_held_modes(tag) != 0)
		why = "held by this connection in another mode";
	else if (holders != NIL)
		why = describe_blockers(tag, holders);
	else
		why = "not held by anyone";

	ereport(
		WARNING, errcode(ERRCODE_WARNING),
		errmsg("%s was not released: it is %s", what, why),
		holders != NIL && lockmgr_held_modes(tag) == 0
			? errhint(
				  "A session lock must be released on the connection that took it. A pooler may have changed the connection.")
			: 0);
}
