/*
 * lease.c
 *	  Leases with fencing tokens: who may do what to a lease, and when.
 *
 * Each lease name has two transaction locks.
 *
 * Whoever changes a lease takes the write lock, reads the row again and keeps
 * the lock until commit.  So a name has one live row; and a token, being drawn
 * under the lock, is higher than all that were committed before it.
 *
 * coord_lease_check takes the fence shared and then reads the row, and a new
 * lease takes the fence exclusively.  So nobody takes over from a transaction
 * that has checked, while renewal and release, which leave the fence alone, go
 * on.  The new owner keeps the fence until commit: if it has itself released
 * the old lease, others see that one as live until then.
 *
 * A call first reads the row with no lock.  One that has nothing to do, as the
 * lease is another's or is lost, therefore gets in nobody's way.
 *
 * Nothing here waits; lease_call.c does, between attempts.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/builtins.h"

#include "base/args.h"
#include "base/compat.h"
#include "core/report.h"
#include "features/lease_call.h"
#include "features/lease_commit.h"
#include "features/lease_store.h"
#include "server/catalog.h"

/* The arguments and result of coord_lease_acquire. */
typedef struct Bid
{
	Lease wanted; /* its token is set on success */
	Utf8 name;
	Duration ttl;
} Bid;

/* The arguments and result of a call that takes a token. */
typedef struct TokenUse
{
	int64 token;
	Duration ttl; /* of a renewal */
	bool live;
} TokenUse;

/* "scope:id", which is the id of the lease's locks. */
static Utf8
whole_name(const Lease *lease)
{
	char *joined = psprintf("%s:%s", text_to_cstring(lease->scope),
							text_to_cstring(lease->id));
	Utf8 name = utf8_from_server(joined, (int) strlen(joined));

	/* Only a row that was written by SQL can fail this. */
	if (name.len > MAX_SCOPE_BYTES + 1 + MAX_ID_BYTES)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("the name of lease " INT64_FORMAT " is too long",
					   lease->token));
	return name;
}

static Duration
arg_ttl(FunctionCallInfo fcinfo, int n)
{
	double ms;

	arg_require(fcinfo, n, "ttl_ms");
	ms = PG_GETARG_FLOAT8(n);
	if (isnan(ms) || ms <= 0 || ms > MAX_DURATION_MS)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("ttl_ms must be more than 0 and at most %g",
					   MAX_DURATION_MS));
	return duration_from_ms(ms);
}

static bool
same_text(const text *a, const text *b)
{
	return VARSIZE_ANY_EXHDR(a) == VARSIZE_ANY_EXHDR(b) &&
		   memcmp(VARDATA_ANY(a), VARDATA_ANY(b), VARSIZE_ANY_EXHDR(a)) == 0;
}

static Lease *
first_live(List *leases)
{
	ListCell *cell;

	foreach(cell, leases)
	{
		if (lease_is_live(lfirst(cell)))
			return lfirst(cell);
	}
	return NULL;
}

static bool
is_anothers(const Lease *live, const Lease *wanted)
{
	return live != NULL && !(same_text(live->owner, wanted->owner) &&
							 same_text(live->rolname, wanted->rolname));
}

static bool
extend(LeaseCall *call, Bid *bid, Lease *live)
{
	TimestampTz wanted = GetCurrentTimestamp() + bid->ttl;

	if (!lease_lock_row(call->store, live, &call->obstacle))
		return false;
	live->expires_at = Max(live->expires_at, wanted);
	lease_write(call->store, live);
	bid->wanted.token = live->token;
	return true;
}

static bool
try_acquire(LeaseCall *call, void *arg)
{
	Bid *bid = arg;
	const Lease *wanted = &bid->wanted;
	uint32 rings = lease_rings(bid->name);
	List *rows = lease_all_named(call->store, wanted->scope, wanted->id);
	Lease *live = first_live(rows);

	if (!is_anothers(live, wanted))
	{
		if (!lease_call_lock(call, SCOPE_LEASE_WRITE, bid->name,
							 MODE_EXCLUSIVE))
			return false;
		rows = lease_all_named(call->store, wanted->scope, wanted->id);
		live = first_live(rows);
	}

	if (is_anothers(live, wanted))
	{
		lease_call_await_owner(call, bid->name, rings, live->expires_at);
		return false;
	}
	if (live != NULL)
		return extend(call, bid, live);
	return lease_call_lock(call, SCOPE_FENCE, bid->name, MODE_EXCLUSIVE) &&
		   lease_create(call->store, &bid->wanted, bid->ttl, rows,
						&call->obstacle);
}

/*
 * Some encodings have two spellings for one character.  Going through UTF-8
 * gives the rows one name wherever the locks have one.
 */
static text *
utf8_to_text(Utf8 value)
{
	return cstring_to_text(utf8_to_server(pnstrdup(value.data, value.len)));
}

PG_FUNCTION_INFO_V1(dbcoord_lease_acquire);
Datum
dbcoord_lease_acquire(PG_FUNCTION_ARGS)
{
	LeaseCall call = {catalog_schema(fcinfo), RowExclusiveLock};
	Utf8 scope = arg_scope(fcinfo, 0);
	Bid bid = {0};

	refuse_reserved_scope(scope);
	bid.wanted.scope = utf8_to_text(scope);
	bid.wanted.id = utf8_to_text(arg_id(fcinfo, 1));
	bid.wanted.owner = utf8_to_text(arg_word(fcinfo, 2, "owner"));
	bid.wanted.rolname = cstring_to_text(GetUserNameFromId(GetUserId(), false));
	bid.name = whole_name(&bid.wanted);
	bid.ttl = arg_ttl(fcinfo, 3);
	call.timeout = arg_timeout(fcinfo, 4, policy_timeout(&no_policy));
	check_can_lock("a lease");
	PreventCommandIfReadOnly("coord_lease_acquire()");

	if (lease_call_run(&call, try_acquire, &bid) != OUTCOME_GRANTED)
		PG_RETURN_NULL();
	stats_count_acquired(utf8_from_cstring(SCOPE_LEASE), 1);
	lease_commit_durably();
	PG_RETURN_INT64(bid.wanted.token);
}

static void
authorize(const Lease *lease)
{
	char *rolname = text_to_cstring(lease->rolname);
	Oid role = get_role_oid(rolname, true);

	if (!(OidIsValid(role) && is_member_of_role(GetUserId(), role)) &&
		!owns_database(MyDatabaseId, GetUserId()))
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("permission denied for lease %s",
				   id_quoted(whole_name(lease))),
			errdetail(
				"Only role \"%s\", its members and the database's owner may use it.",
				rolname));
}

/*
 * Take one of the locks of a token's lease, and set use->live.  On success
 * *lease is the row as it is under that lock, or NULL if the lease is lost.
 */
static bool
lock_lease(LeaseCall *call, TokenUse *use, const char *scope, LOCKMODE mode,
		   Lease **lease)
{
	Lease *seen = lease_live_by_token(call->store, use->token);

	*lease = NULL;
	use->live = seen != NULL;
	if (seen == NULL)
		return true;

	authorize(seen);
	if (!lease_call_lock(call, scope, whole_name(seen), mode))
		return false;

	/* A new version could have another name or role: start again. */
	if (!latest_has_version(call->store, &seen->tid) || !lease_is_live(seen))
		return false;
	*lease = seen;
	return true;
}

/* The same, for a call that is to change the row. */
static bool
lock_for_change(LeaseCall *call, TokenUse *use, Lease **lease)
{
	return lock_lease(call, use, SCOPE_LEASE_WRITE, MODE_EXCLUSIVE, lease) &&
		   (*lease == NULL ||
			lease_lock_row(call->store, *lease, &call->obstacle));
}

static bool
try_renew(LeaseCall *call, void *arg)
{
	TokenUse *use = arg;
	Lease *lease;

	if (!lock_for_change(call, use, &lease))
		return false;
	if (lease != NULL)
	{
		TimestampTz expires_at = GetCurrentTimestamp() + use->ttl;

		if (expires_at < lease->expires_at)
			lease_ring_at_commit(whole_name(lease));
		lease->expires_at = expires_at;
		lease_write(call->store, lease);
		lease_commit_durably();
	}
	return true;
}

/* It need not be durable: the next owner's commit flushes it too. */
static bool
try_release(LeaseCall *call, void *arg)
{
	Lease *lease;

	if (!lock_for_change(call, arg, &lease))
		return false;
	if (lease != NULL)
	{
		lease_delete(call->store, lease);
		lease_ring_at_commit(whole_name(lease));
	}
	return true;
}

static bool
try_check(LeaseCall *call, void *arg)
{
	Lease *lease;

	return lock_lease(call, arg, SCOPE_FENCE, MODE_SHARED, &lease);
}

static void
report_not_reached(const LeaseCall *call, const char *verb, int64 token,
				   Outcome outcome)
{
	const char *detail =
		psprintf("Lock %s is %s.", label_quoted(&call->episode.waiter.label),
				 describe_refusal(&call->episode));

	if (outcome == OUTCOME_REJECTED)
		ereport(
			ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			errmsg("could not %s lease " INT64_FORMAT ": too many are waiting",
				   verb, token),
			errdetail_internal("%s", detail),
			errhint(
				"Nothing was changed; try again later. The limit is dbcoord.max_waiters."),
			errreason("coord_queue_full"));

	ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			errmsg("could not %s lease " INT64_FORMAT ": timed out after %s",
				   verb, token, duration_text(call->timeout)),
			errdetail_internal("%s", detail),
			errhint("Nothing was changed; try again."),
			errreason("coord_lock_timeout"));
}

/*
 * Run a call that takes a token, and return whether the lease was live.  It has
 * no timeout_ms, so lock_timeout applies.
 */
static bool
use_token(FunctionCallInfo fcinfo, const char *verb, LOCKMODE store_mode,
		  LeaseAttempt attempt, Duration ttl)
{
	LeaseCall call = {catalog_schema(fcinfo), store_mode,
					  LockTimeout > 0 ? LockTimeout * MSEC : FOREVER};
	TokenUse use = {.ttl = ttl};
	Outcome outcome;

	arg_require(fcinfo, 0, "token");
	use.token = PG_GETARG_INT64(0);
	check_can_lock("a lease");
	if (store_mode != AccessShareLock && XactReadOnly)
		PreventCommandIfReadOnly(psprintf("coord_lease_%s()", verb));

	outcome = lease_call_run(&call, attempt, &use);
	if (outcome != OUTCOME_GRANTED)
		report_not_reached(&call, verb, use.token, outcome);
	return use.live;
}

PG_FUNCTION_INFO_V1(dbcoord_lease_renew);
Datum
dbcoord_lease_renew(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(use_token(fcinfo, "renew", RowExclusiveLock, try_renew,
							 arg_ttl(fcinfo, 1)));
}

PG_FUNCTION_INFO_V1(dbcoord_lease_release);
Datum
dbcoord_lease_release(PG_FUNCTION_ARGS)
{
	PG_RETURN_BOOL(
		use_token(fcinfo, "release", RowExclusiveLock, try_release, 0));
}

PG_FUNCTION_INFO_V1(dbcoord_lease_check);
Datum
dbcoord_lease_check(PG_FUNCTION_ARGS)
{
	if (!use_token(fcinfo, "check", AccessShareLock, try_check, 0))
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("lease " INT64_FORMAT " is lost", PG_GETARG_INT64(0)),
				errdetail("It has expired, or was released or taken away."),
				errhint(
					"Stop the work that it protected, and acquire it anew."),
				errreason("coord_lease_lost"));
	PG_RETURN_BOOL(true);
}
