/*
 * lock.c
 *	  coord_lock and its relatives.
 */
#include "postgres.h"

#include "access/xact.h"
#include "lib/qunique.h"
#include "miscadmin.h"

#include "base/args.h"
#include "base/compat.h"
#include "core/report.h"
#include "server/callsite.h"

/* The arguments of the four locking functions. */
enum
{
	ARG_SCOPE,
	ARG_ID,
	ARG_TIMEOUT,
	ARG_MODE,
	ARG_SESSION,
	ARG_WITHIN,
	ARG_LEGACY
};

/* The legacy key, and "within". */
#define MAX_ESCORTS (1 + MAX_WITHIN)

static int
compare_keys(const void *a, const void *b)
{
	int64 left = tag_key(&((const LockStep *) a)->tag);
	int64 right = tag_key(&((const LockStep *) b)->tag);

	return (left > right) - (left < right);
}

/* Add the call's own locks: each once, in the order that all callers use. */
static void
add_targets(Request *request, const Utf8 *ids, int nids, LOCKMODE mode)
{
	LockStep *targets = &request->steps[request->nsteps];

	for (int i = 0; i < nids; i++)
	{
		LockName name = {request->scope, ids[i]};

		CHECK_FOR_INTERRUPTS();
		request_add(request, &name, tag_from_key(name_key(&name)), mode, false);
	}
	if (nids > 1)
	{
		qsort(targets, nids, sizeof(LockStep), compare_keys);
		request->nsteps -=
			nids - (int) qunique(targets, nids, sizeof(LockStep), compare_keys);
	}
}

static void
add_escorts(Request *request, FunctionCallInfo fcinfo, LOCKMODE mode)
{
	LOCKMODE intent =
		mode == MODE_SHARED ? MODE_INTENT_SHARED : MODE_INTENT_EXCLUSIVE;
	LockName names[MAX_WITHIN];
	LOCKTAG tag;

	if (arg_legacy(fcinfo, ARG_LEGACY, &names[0], &tag))
		request_add(request, &names[0], tag, intent, true);

	for (int i = 0, n = arg_within(fcinfo, ARG_WITHIN, names); i < n; i++)
		request_add(request, &names[i],
					tag_from_key(name_key_cached(&names[i])), intent, true);
}

static bool
is_target(const Request *request, int nescorts, const LOCKTAG *tag)
{
	for (int i = nescorts; i < request->nsteps; i++)
	{
		if (tag_equal(&request->steps[i].tag, tag))
			return true;
	}
	return false;
}

/* Two callers that each held an intent on their own lock would deadlock. */
static void
check_escorts(Request *request, int nescorts, bool has_legacy)
{
	for (int i = has_legacy ? 1 : 0; i < nescorts; i++)
	{
		if (is_target(request, nescorts, &request->steps[i].tag))
			ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					errmsg("lock %s cannot be within itself",
						   name_quoted(&request->steps[i].name)));
	}

	/* If older code used this very key, the lock itself excludes it. */
	if (has_legacy && is_target(request, nescorts, &request->steps[0].tag))
	{
		request->steps++;
		request->nsteps--;
	}
}

static void
warn_of_mistakes(FunctionCallInfo fcinfo)
{
	static bool warned_of_bare_call;
	static bool warned_of_snapshot;

	if (!warned_of_bare_call && callsite_is_whole_transaction(fcinfo))
	{
		warned_of_bare_call = true;
		ereport(
			WARNING, errcode(ERRCODE_NO_ACTIVE_SQL_TRANSACTION),
			errmsg(
				"a transaction lock taken outside a transaction block is released at once"),
			errhint("Take it after BEGIN, or pass session => true."));
	}
	else if (!warned_of_snapshot && XactIsoLevel == XACT_REPEATABLE_READ)
	{
		warned_of_snapshot = true;
		ereport(
			WARNING, errcode(ERRCODE_WARNING),
			errmsg(
				"under REPEATABLE READ, this transaction may not see what the lock's last holder committed"),
			errdetail("Its snapshot is older than the lock."),
			errhint(
				"Use READ COMMITTED, or take a session lock before BEGIN."));
	}
}

/* "steps" has room for the ids and MAX_ESCORTS more. */
static bool
lock_ids(FunctionCallInfo fcinfo, Utf8 scope, const Utf8 *ids, int nids,
		 LockStep *steps, bool raise)
{
	LOCKMODE mode = arg_mode(fcinfo, ARG_MODE);
	Request request;
	Policy policy;
	int nescorts;
	Outcome outcome;

	refuse_reserved_scope(scope);
	arg_require(fcinfo, ARG_SESSION, "session");
	check_can_lock("a lock");
	policy_refresh(fcinfo);
	policy = policy_for(scope);

	request_init(&request, scope, steps, PG_GETARG_BOOL(ARG_SESSION),
				 arg_timeout(fcinfo, ARG_TIMEOUT, policy_timeout(&policy)));
	request.policy = policy;
	add_escorts(&request, fcinfo, mode);
	if (nids == 0)
		return true;
	nescorts = request.nsteps;
	add_targets(&request, ids, nids, mode);
	check_escorts(&request, nescorts, !PG_ARGISNULL(ARG_LEGACY));

	outcome = acquire(&request);
	if (outcome != OUTCOME_GRANTED && raise)
		report_not_acquired(&request, outcome);
	if (outcome == OUTCOME_GRANTED && !request.session)
		warn_of_mistakes(fcinfo);
	return outcome == OUTCOME_GRANTED;
}

static bool
lock_one(FunctionCallInfo fcinfo, bool raise)
{
	Utf8 scope = arg_scope(fcinfo, ARG_SCOPE);
	Utf8 id = arg_id(fcinfo, ARG_ID);
	LockStep steps[MAX_ESCORTS + 1];

	return lock_ids(fcinfo, scope, &id, 1, steps, raise);
}

static bool
lock_many(FunctionCallInfo fcinfo, bool raise)
{
	Utf8 scope = arg_scope(fcinfo, ARG_SCOPE);
	int nids;
	Utf8 *ids = arg_ids(fcinfo, ARG_ID, &nids);

	return lock_ids(fcinfo, scope, ids, nids,
					palloc((MAX_ESCORTS + nids) * sizeof(LockStep)), raise);
}

PG_FUNCTION_INFO_V1(dbcoord_lock);
Datum
dbcoord_lock(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(lock_one(fcinfo, true));
}

PG_FUNCTION_INFO_V1(dbcoord_try_lock);
Datum
dbcoord_try_lock(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(lock_one(fcinfo, false));
}

PG_FUNCTION_INFO_V1(dbcoord_lock_many);
Datum
dbcoord_lock_many(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(lock_many(fcinfo, true));
}

PG_FUNCTION_INFO_V1(dbcoord_try_lock_many);
Datum
dbcoord_try_lock_many(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(lock_many(fcinfo, false));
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
	hold = holds_find(&tag, mode, true);
	if (hold == NULL || hold->claims == 0)
	{
		warn_not_released(psprintf("lock %s", name_quoted(&name)), &tag, mode);
		PG_RETURN_BOOL(false);
	}
	holds_release(hold);
	PG_RETURN_BOOL(true);
}

PG_FUNCTION_INFO_V1(dbcoord_unlock_all);
Datum
dbcoord_unlock_all(PG_FUNCTION_ARGS)
{
	holds_reconcile();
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
