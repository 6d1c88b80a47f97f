/*
 * guard.c
 *	  coord_migrate_guard and its relatives.
 */
#include "postgres.h"

#include <limits.h>

#include "access/xact.h"
#include "miscadmin.h"

#include "base/args.h"
#include "core/form.h"
#include "core/grants.h"
#include "core/protect.h"
#include "core/report.h"
#include "ddl/settle.h"
#include "guard/settings.h"
#include "guard/wait.h"
#include "job/worker.h"
#include "server/callsite.h"
#include "state/config.h"
#include "server/transaction.h"

/* Next comes "session", which the procedure lacks, and then the legacy key. */
enum
{
	ARG_NAME,
	ARG_TIMEOUT,
	ARG_LOCK_TIMEOUT,
	ARG_STATEMENT_TIMEOUT,
	ARG_LEGACY = ARG_SESSION + 1
};

#define DEFAULT_LOCK_TIMEOUT 3000

/* When this connection asked for the oldest guard that it holds. */
static TimestampTz guarded_since;

/* The value for one of the server's timeout settings, where 0 means none. */
static int
arg_setting(FunctionCallInfo fcinfo, int n, int if_null, const char *what)
{
	double ms;

	if (PG_ARGISNULL(n))
		return if_null;

	ms = PG_GETARG_FLOAT8(n);
	if (isinf(ms) && ms > 0)
		return 0;
	if (isnan(ms) || ms < 0 || ms > INT_MAX)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("%s must be between 0 and %d", what, INT_MAX),
				errhint("0 means no limit."));
	return (int) ceil(ms);
}

static void
read_arguments(FunctionCallInfo fcinfo, Form form, GuardCall *guard,
			   GuardTerms *terms)
{
	LockName name = {utf8_from_cstring(SCOPE_GUARD),
					 arg_word(fcinfo, ARG_NAME, "name")};
	LockName legacy;
	LOCKTAG legacy_tag;

	guard->fcinfo = fcinfo;
	guard->commits = form == FORM_PROCEDURE;
	if (!guard->commits)
		arg_require(fcinfo, ARG_SESSION, "session");

	terms->session = guard->commits || PG_GETARG_BOOL(ARG_SESSION);
	terms->lock_timeout = arg_setting(fcinfo, ARG_LOCK_TIMEOUT,
									  DEFAULT_LOCK_TIMEOUT, "lock_timeout_ms");
	terms->statement_timeout =
		arg_setting(fcinfo, ARG_STATEMENT_TIMEOUT, 0, "statement_timeout_ms");

	terms->tag = tag_from_key(name_key(&name));

	call_init(&guard->call, WAITER_GUARD, name.scope, guard->requests,
			  terms->session,
			  arg_timeout(fcinfo, ARG_TIMEOUT, form == FORM_TRY ? 0 : FOREVER));
	if (!terms->session)
		guard->call.owner = callsite_lock_owner();
	guard->call.guards_reads = true;
	guard->call.policy.log_hold = LOG_EVERY_HOLD;
	call_add(&guard->call, &name, terms->tag, MODE_EXCLUSIVE);

	/* Last and exclusively, or waiters would keep it from the holder's tool. */
	if (arg_legacy(fcinfo, guard->commits ? ARG_SESSION : ARG_LEGACY, &legacy,
				   &legacy_tag) &&
		!tag_equal(&legacy_tag, &terms->tag))
		call_add(&guard->call, &legacy, legacy_tag, MODE_EXCLUSIVE)->implied =
			true;
}

/* Bring the holds and the settings up to date, and find a session guard. */
static Hold *
find_session_guard(const LOCKTAG *tag)
{
	Hold *hold;

	holds_reconcile();
	guard_settings_follow();
	hold = holds_find(tag, MODE_EXCLUSIVE, true);
	return hold != NULL && hold->named > 0 ? hold : NULL;
}

static void
report_failure(const GuardCall *guard, Outcome outcome)
{
	const Call *call = &guard->call;
	Refusal words = {
		"take",
		guard_describe(&guard->requests[0].name),
		call->timeout,
		psprintf("The %s",
				 guard_describe(&guard->requests[call->ngranted].name)),
		"Nothing was taken; try again, or pass timeout_ms => -1 to wait as long as it takes.",
		"coord_guard_timeout"};

	if (outcome == OUTCOME_YIELDED)
	{
		words.reason = "coord_guard_yield";
		words.hint =
			guard->why_not_aside == NULL
				? "Release the advisory locks that this connection holds, and try again."
				: psprintf(
					  "This connection could not step aside, because %s. Roll back, and use CALL coord_migrate_acquire() outside a transaction block.",
					  guard->why_not_aside);
	}
	report_refusal(&call->contention, outcome, words);
}

/* A caller that tries again in this transaction would do so for ever. */
static void
warn_if_in_the_way(GuardCall *guard)
{
	if (IsTransactionBlock() && guard_blocks_holder(guard))
		ereport(WARNING, errcode(ERRCODE_WARNING),
				errmsg("the holder of %s is waiting for this connection",
					   guard_describe(
						   &guard->requests[guard->call.ngranted].name)),
				errhint("Roll back before you try again."));
}

/*
 * SERIALIZABLE finds a stale read only if the last holder was serializable too.
 *
 * A call that holds must not fail.  ereport would serve a pending cancel, and
 * raise over any of the user's text that the client's encoding lacks.  So the
 * warning has neither the guard's name nor a context.
 */
static void
warn_of_old_snapshot(void)
{
	ErrorContextCallback *context = error_context_stack;

	HOLD_INTERRUPTS();
	error_context_stack = NULL;
	ereport(
		WARNING, errcode(ERRCODE_WARNING),
		errmsg(
			"the migration guard was taken after this transaction's snapshot"),
		errdetail("The transaction may not see what the last holder has done."),
		errhint("Use READ COMMITTED, or take the guard before BEGIN."));
	error_context_stack = context;
	RESUME_INTERRUPTS();
}

static bool
take_guard(FunctionCallInfo fcinfo, Form form)
{
	GuardCall guard = {0};
	GuardTerms terms;
	bool alone = callsite_is_alone(fcinfo);
	Outcome outcome;

	read_arguments(fcinfo, form, &guard, &terms);
	check_can_lock("a migration guard");
	if (!grants_admit(&guard.call, form == FORM_TRY))
		return false;

	/* This needs the caller's snapshot, and a call that holds must not fail. */
	jobs_resume(true);
	if (guard.commits)
		protect_commit_callers_work();

	if (find_session_guard(&terms.tag) != NULL && terms.session)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_IN_USE),
			errmsg("this connection already holds %s",
				   guard_describe(&guard.requests[0].name)),
			errdetail(
				"It was not released, or a pooler gave this connection to another client."),
			errhint(
				"Call coord_migrate_release() after migrating. Behind a transaction pooler, pass session => false."),
			errreason("coord_guard_held"));

	guard_settings_reserve();
	outcome = guard_acquire(&guard);
	if (outcome != OUTCOME_GRANTED)
	{
		if (form != FORM_TRY)
			report_failure(&guard, outcome);
		warn_if_in_the_way(&guard);
		return false;
	}

	if (config_held_guard == 0)
		guarded_since = GetCurrentTransactionStartTimestamp();
	guard_settings_apply(&terms);

	events_note(EVENT_GUARD_TAKEN, &guard.requests[0].name,
				guard.call.contended ? guard.call.contention.duration : 0,
				NULL);
	if (alone && !terms.session)
		protect_refuse_at_commit("a migration guard", HINT_BEGIN_OR_SESSION);
	else if (IsolationIsSerializable() &&
			 (IsTransactionBlock() || !terms.session))
		warn_of_old_snapshot();
	return true;
}

PG_FUNCTION_INFO_V1(dbcoord_migrate_guard);
Datum
dbcoord_migrate_guard(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(take_guard(fcinfo, FORM_FUNCTION));
}

PG_FUNCTION_INFO_V1(dbcoord_try_migrate_guard);
Datum
dbcoord_try_migrate_guard(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(take_guard(fcinfo, FORM_TRY));
}

PG_FUNCTION_INFO_V1(dbcoord_migrate_acquire);
Datum
dbcoord_migrate_acquire(PG_FUNCTION_ARGS)
{
	procedure_begin(
		fcinfo, "coord_migrate_acquire",
		"Call it with autocommit on, or use SELECT coord_migrate_guard().");
	take_guard(fcinfo, FORM_PROCEDURE);
	procedure_end();
	PG_RETURN_VOID();
}

PG_FUNCTION_INFO_V1(dbcoord_migrate_release);
Datum
dbcoord_migrate_release(PG_FUNCTION_ARGS)
{
	LockName name = {utf8_from_cstring(SCOPE_GUARD),
					 arg_word(fcinfo, ARG_NAME, "name")};
	LOCKTAG tag = tag_from_key(name_key(&name));
	Hold *hold = find_session_guard(&tag);

	/* Clean-up code calls this, and an error would hide the real one. */
	if (hold == NULL)
	{
		warn_not_released(guard_describe(&name), &tag, MODE_EXCLUSIVE);
		PG_RETURN_BOOL(false);
	}

	/* The other replicas go on only once the schema is complete. */
	PG_TRY();
	{
		settle_release(fcinfo, tag_key(&tag), guarded_since);
	}
	PG_FINALLY();
	{
		holds_unlock(hold);
		guard_settings_follow();
	}
	PG_END_TRY();
	PG_RETURN_BOOL(true);
}
