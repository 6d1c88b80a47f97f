/*
 * lock.c
 *	  coord_lock and its relatives.
 */
#include "postgres.h"

#include "lib/qunique.h"
#include "miscadmin.h"

#include "base/args.h"
#include "base/compat.h"
#include "core/form.h"
#include "core/report.h"
#include "server/transaction.h"

/* For the places of "session" and "within", see form.h. */
enum
{
	ARG_SCOPE,
	ARG_ID,
	ARG_TIMEOUT,
	ARG_MODE,
	ARG_LEGACY = ARG_WITHIN + 1
};

/* The legacy key, and "within". */
#define MAX_IMPLIED (1 + MAX_WITHIN)

static int
compare_keys(const void *a, const void *b)
{
	int64 left = tag_key(&((const Request *) a)->tag);
	int64 right = tag_key(&((const Request *) b)->tag);

	return (left > right) - (left < right);
}

/* Add the call's own locks: each once, in the order that all callers use. */
static void
add_named(Call *call, const Utf8 *ids, int nids, LOCKMODE mode)
{
	Request *named = &call->requests[call->nrequests];

	for (int i = 0; i < nids; i++)
	{
		LockName name = {call->scope, ids[i]};

		CHECK_FOR_INTERRUPTS();
		call_add(call, &name, tag_from_key(name_key(&name)), mode);
	}
	if (nids > 1)
	{
		qsort(named, nids, sizeof(Request), compare_keys);
		call->nrequests -=
			nids - (int) qunique(named, nids, sizeof(Request), compare_keys);
	}
}

/* Returns whether they begin with a legacy key. */
static bool
add_implied(Call *call, FunctionCallInfo fcinfo, Form form, LOCKMODE mode)
{
	LOCKMODE intent =
		mode == MODE_SHARED ? MODE_INTENT_SHARED : MODE_INTENT_EXCLUSIVE;
	LockName name;
	LOCKTAG tag;
	bool has_legacy =
		form != FORM_PROCEDURE && arg_legacy(fcinfo, ARG_LEGACY, &name, &tag);

	if (has_legacy)
		call_add(call, &name, tag, intent)->implied = true;
	form_add_within(call, fcinfo, form, intent);
	return has_legacy;
}

static bool
is_named(const Call *call, int nimplied, const LOCKTAG *tag)
{
	for (int i = nimplied; i < call->nrequests; i++)
	{
		if (tag_equal(&call->requests[i].tag, tag))
			return true;
	}
	return false;
}

/* Two callers that each held an intent on their own lock would deadlock. */
static void
check_implied(Call *call, int nimplied, bool has_legacy)
{
	for (int i = has_legacy ? 1 : 0; i < nimplied; i++)
	{
		if (is_named(call, nimplied, &call->requests[i].tag))
			refuse_within_itself(&call->requests[i].name);
	}

	/* If older code used this very key, the lock itself excludes it. */
	if (has_legacy && is_named(call, nimplied, &call->requests[0].tag))
	{
		call->requests++;
		call->nrequests--;
	}
}

/* The lock that was asked for and, if it is another, the one in the way. */
static char *
describe_subject(const Call *call)
{
	const Request *blocked = &call->requests[call->ngranted];
	const Request *asked = blocked;

	while (asked->implied)
		asked++;
	if (asked == blocked)
		return name_quoted(&asked->name);
	if (scope_is_reserved(blocked->name.scope))
		return psprintf("%s with legacy key %.*s", name_quoted(&asked->name),
						blocked->name.id.len, blocked->name.id.data);
	return psprintf("%s within %s", name_quoted(&asked->name),
					name_quoted(&blocked->name));
}

/* "requests" has room for the ids and MAX_IMPLIED more. */
static bool
lock_ids(FunctionCallInfo fcinfo, Form form, Utf8 scope, const Utf8 *ids,
		 int nids, Request *requests)
{
	LOCKMODE mode = arg_mode(fcinfo, ARG_MODE);
	Call call;
	bool has_legacy;
	int nimplied;
	Outcome outcome;

	form_begin(&call, fcinfo, form, "a lock", scope, requests, ARG_TIMEOUT);
	has_legacy = add_implied(&call, fcinfo, form, mode);
	if (nids == 0)
		return true;
	nimplied = call.nrequests;
	add_named(&call, ids, nids, mode);
	check_implied(&call, nimplied, has_legacy);

	call.guards_reads = true;
	outcome = form_run(&call, fcinfo, form, call_take_all);
	if (outcome != OUTCOME_GRANTED && form != FORM_TRY)
		report_refusal(&call.contention, outcome,
					   (Refusal){"lock", describe_subject(&call),
								 call.timeout});
	return outcome == OUTCOME_GRANTED;
}

static bool
lock_one(FunctionCallInfo fcinfo, Form form)
{
	Utf8 scope = arg_scope(fcinfo, ARG_SCOPE);
	Utf8 id = arg_id(fcinfo, ARG_ID);
	Request requests[MAX_IMPLIED + 1];

	return lock_ids(fcinfo, form, scope, &id, 1, requests);
}

static bool
lock_many(FunctionCallInfo fcinfo, Form form)
{
	Utf8 scope = arg_scope(fcinfo, ARG_SCOPE);
	int nids;
	Utf8 *ids = arg_ids(fcinfo, ARG_ID, &nids);

	return lock_ids(fcinfo, form, scope, ids, nids,
					palloc((MAX_IMPLIED + nids) * sizeof(Request)));
}

PG_FUNCTION_INFO_V1(dbcoord_lock);
Datum
dbcoord_lock(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(lock_one(fcinfo, FORM_FUNCTION));
}

PG_FUNCTION_INFO_V1(dbcoord_try_lock);
Datum
dbcoord_try_lock(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(lock_one(fcinfo, FORM_TRY));
}

PG_FUNCTION_INFO_V1(dbcoord_lock_many);
Datum
dbcoord_lock_many(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(lock_many(fcinfo, FORM_FUNCTION));
}

PG_FUNCTION_INFO_V1(dbcoord_try_lock_many);
Datum
dbcoord_try_lock_many(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(lock_many(fcinfo, FORM_TRY));
}

PG_FUNCTION_INFO_V1(dbcoord_lock_acquire);
Datum
dbcoord_lock_acquire(PG_FUNCTION_ARGS)
{
	procedure_begin(fcinfo, "coord_lock_acquire",
					"Call it with autocommit on, or use SELECT coord_lock().");
	lock_one(fcinfo, FORM_PROCEDURE);
	procedure_end();
	PG_RETURN_VOID();
}

/* The first two arguments of the remaining functions. */
static LockName
arg_name(FunctionCallInfo fcinfo)
{
	LockName name;

	name.scope = arg_scope(fcinfo, 0);
	name.id = arg_id(fcinfo, 1);
	return name;
}

PG_FUNCTION_INFO_V1(dbcoord_unlock);
Datum
dbcoord_unlock(PG_FUNCTION_ARGS)
{
	LockName name = arg_name(fcinfo);
	LOCKMODE mode = arg_mode(fcinfo, 2);
	LOCKTAG tag = tag_from_key(name_key(&name));
	Hold *hold;

	refuse_reserved_scope(name.scope);
	holds_reconcile();
	hold = holds_find_unlost(&tag, mode);
	if (hold == NULL || hold->named == 0)
	{
		warn_not_released(psprintf("lock %s", name_quoted(&name)), &tag, mode);
		PG_RETURN_BOOL(false);
	}
	holds_unlock(hold);
	PG_RETURN_BOOL(true);
}

PG_FUNCTION_INFO_V1(dbcoord_unlock_all);
Datum
dbcoord_unlock_all(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT64(holds_release_session());
}

PG_FUNCTION_INFO_V1(dbcoord_held);
Datum
dbcoord_held(PG_FUNCTION_ARGS)
{
	LockName name = arg_name(fcinfo);
	LOCKMODE mode = arg_mode(fcinfo, 2);
	LOCKTAG tag = tag_from_key(name_key(&name));

	PG_RETURN_BOOL(lock_held_by_me(&tag, mode) ||
				   lock_held_by_me(&tag, MODE_EXCLUSIVE));
}

PG_FUNCTION_INFO_V1(dbcoord_key);
Datum
dbcoord_key(PG_FUNCTION_ARGS)
{
	LockName name = arg_name(fcinfo);

	PG_RETURN_INT64(name_key(&name));
}
