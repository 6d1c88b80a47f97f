/*
 * form.c
 *	  What the routines that take a user's locks and permits have in common.
 */
#include "postgres.h"

#include "base/args.h"
#include "core/form.h"
#include "core/grants.h"
#include "core/protect.h"
#include "server/callsite.h"
#include "server/transaction.h"

/* Begin a call for "what", under its scope's policy. */
void
form_begin(Call *call, FunctionCallInfo fcinfo, Form form, const char *what,
		   Utf8 scope, Request *requests, int timeout_arg)
{
	Policy policy;

	refuse_reserved_scope(scope);
	if (form != FORM_PROCEDURE)
		arg_require(fcinfo, ARG_SESSION, "session");
	check_can_lock(what);
	policy_refresh(fcinfo);
	policy = policy_for(scope);

	call_init(call, WAITER_LOCK, scope, requests,
			  form == FORM_PROCEDURE || PG_GETARG_BOOL(ARG_SESSION),
			  arg_timeout(fcinfo, timeout_arg, policy_timeout(&policy)));
	call->policy = policy;
}

void
form_add_within(Call *call, FunctionCallInfo fcinfo, Form form, LOCKMODE intent)
{
	LockName names[MAX_WITHIN];
	int count =
		arg_within(fcinfo, form == FORM_PROCEDURE ? ARG_SESSION : ARG_WITHIN,
				   names);

	for (int i = 0; i < count; i++)
		call_add(call, &names[i], tag_from_key(name_key(&names[i])), intent)
			->implied = true;
}

void
refuse_within_itself(const LockName *name)
{
	ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("lock %s cannot be within itself", name_quoted(name)));
}

/* A snapshot would hold back vacuum, and the holder's concurrent builds. */
static Outcome
drop_snapshot(Call *call)
{
	procedure_commit();
	return OUTCOME_GRANTED;
}

Outcome
form_run(Call *call, FunctionCallInfo fcinfo, Form form,
		 AttemptFunction attempt)
{
	Outcome outcome;

	if (!grants_admit(call, form == FORM_TRY))
		return OUTCOME_BUSY;

	if (!call->session)
		call->owner = callsite_lock_owner();
	else if (form == FORM_PROCEDURE)
	{
		protect_commit_callers_work();
		call->before_wait = drop_snapshot;
	}

	outcome = call_run(call, attempt);
	if (outcome == OUTCOME_GRANTED && !call->session &&
		callsite_is_alone(fcinfo))
		protect_refuse_at_commit(call->line == NO_LINE ? "a lock" : "a permit",
								 HINT_BEGIN_OR_SESSION);
	return outcome;
}
