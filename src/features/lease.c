/*
 * lease.c
 *	  Leases with fencing tokens.
 *
 * Each lease name has two transaction locks:
 *
 * - The write lock.  Whoever changes a lease takes it, reads the row again and
 *	 keeps the lock until commit.  So a name has one live row, and a token,
 *which is drawn under the lock, is higher than all that were committed before
 *it.
 * - The fence.  coord_lease_check takes it shared and then reads the row; a new
 *	 lease takes it exclusively.  So nobody takes over from a transaction that
 *	 has checked, while renewal and release, which leave the fence alone, go on.
 *
 * A new owner never waits for one of the two while it has the other, since the
 * old owner may take them in either order.
 */
#include "postgres.h"

#include "access/table.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/builtins.h"

#include "base/args.h"
#include "base/compat.h"
#include "core/report.h"
#include "features/lease_commit.h"
#include "features/lease_store.h"
#include "server/catalog.h"
#include "server/wait.h"

/* How soon to look again at a row that someone is changing by SQL. */
#define ROW_RETRY (20 * MSEC)

/* A call of coord_lease_acquire. */
typedef struct Bid
{
	Oid schema;
	Lease wanted; /* its token is set on success */
	LockName name;
	Duration ttl;
	TimestampTz deadline;
	TimestampTz retry_at; /* set by a failed attempt */
} Bid;

/* "scope:id", which is the id of the lease's locks. */
static Utf8
whole_name(const Lease *lease)
{
	Utf8 name = utf8_from_text(
		cstring_to_text(psprintf("%s:%s", text_to_cstring(lease->scope),
								 text_to_cstring(lease->id))));

	if (name.len > MAX_SCOPE_BYTES + 1 + MAX_ID_BYTES)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("the name of lease " INT64_FORMAT " is too long",
					   lease->token));
	return name;
}

static int64
bell_key(const Lease *lease)
{
	return name_key(
		&(LockName){utf8_from_cstring(SCOPE_LEASE), whole_name(lease)});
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

/* Take one of the bid's locks, waiting no longer than the deadline; or NULL. */
static Hold *
bid_lock(const Bid *bid, const char *scope, TimestampTz deadline)
{
	Request request;
	LockStep step;

	request_one(&request, &step, scope, bid->name.id, MODE_EXCLUSIVE, false,
				deadline == NO_DEADLINE
					? FOREVER
					: duration_between(GetCurrentTimestamp(), deadline));
	return acquire(&request) == OUTCOME_GRANTED ? step.hold : NULL;
}

static bool
same_text(const text *a, const text *b)
{
	return VARSIZE_ANY_EXHDR(a) == VARSIZE_ANY_EXHDR(b) &&
		   memcmp(VARDATA_ANY(a), VARDATA_ANY(b), VARSIZE_ANY_EXHDR(a)) == 0;
}

/* Find the live lease.  False, with the time to retry, if it is another's. */
static bool
is_available(Bid *bid, Relation store, Lease **live)
{
	*live = lease_live_by_name(store, bid->wanted.scope, bid->wanted.id);
	if (*live == NULL || (same_text((*live)->owner, bid->wanted.owner) &&
						  same_text((*live)->rolname, bid->wanted.rolname)))
		return true;
	bid->retry_at = (*live)->expires_at;
	return false;
}

static bool
extend(Bid *bid, Relation store, Lease *live)
{
	TimestampTz wanted = GetCurrentTimestamp() + bid->ttl;

	if (!lease_lock_row(store, live))
		return false;
	live->expires_at = Max(live->expires_at, wanted);
	lease_write(store, live);
	bid->wanted.token = live->token;
	return true;
}

/* The time starts after all waits, so that it is the owner's in full. */
static bool
create(Bid *bid, Relation store)
{
	Lease *lease = &bid->wanted;

	if (!lease_draw_token(bid->schema, bid->deadline, &lease->token))
		return false;
	lease_sweep(store);
	lease->acquired_at = GetCurrentTimestamp();
	lease->expires_at = lease->acquired_at + bid->ttl;
	lease_write(store, lease);
	return true;
}

/* One attempt.  If it fails, it holds neither lock. */
static bool
attempt(Bid *bid, Relation store)
{
	Lease *live;
	Hold *write;
	Hold *fence = NULL;
	bool fenced_off = false;

	if (!is_available(bid, store, &live) ||
		(write = bid_lock(bid, SCOPE_LEASE_WRITE, bid->deadline)) == NULL)
		return false;

	if (is_available(bid, store, &live))
	{
		if (live != NULL)
		{
			if (extend(bid, store, live))
				return true;
		}
		else if ((fence = bid_lock(bid, SCOPE_FENCE, 0)) == NULL)
			fenced_off = true;
		else if (create(bid, store))
			return true;
	}
	holds_release(write);

	/* The old lease is dead for good, so its checks can only come to an end. */
	if (fenced_off && GetCurrentTimestamp() < bid->deadline &&
		(fence = bid_lock(bid, SCOPE_FENCE, bid->deadline)) != NULL)
		bid->retry_at = 0;
	if (fence != NULL)
		holds_release(fence);
	return false;
}

static Outcome
bid_until_deadline(Bid *bid, Episode *episode)
{
	int64 key = name_key(&bid->name);
	LockRef lease = {tag_from_key(key), MODE_EXCLUSIVE};

	episode_blocked(episode, &lease, &bid->name);
	for (;;)
	{
		uint32 rings = lease_rings(key);
		Relation store =
			lease_store_open(bid->schema, RowExclusiveLock, bid->deadline);

		bid->retry_at = GetCurrentTimestamp() + ROW_RETRY;
		if (store != NULL)
		{
			bool won = attempt(bid, store);

			table_close(store, won ? NoLock : RowExclusiveLock);
			if (won)
				return OUTCOME_GRANTED;
		}

		if (bid->deadline == episode->started)
			return OUTCOME_BUSY;
		if (!episode_wait(episode, -1))
			return OUTCOME_REJECTED;
		if (GetCurrentTimestamp() >= bid->deadline)
			return OUTCOME_TIMEOUT;
		lease_listen(key, rings, Min(bid->retry_at, bid->deadline));
	}
}

static text *
utf8_to_text(Utf8 value)
{
	return cstring_to_text(utf8_to_server(pnstrdup(value.data, value.len)));
}

PG_FUNCTION_INFO_V1(dbcoord_lease_acquire);
Datum
dbcoord_lease_acquire(PG_FUNCTION_ARGS)
{
	MemoryContext context = CurrentMemoryContext;
	Utf8 scope = arg_scope(fcinfo, 0);
	TimestampTz started = GetCurrentTimestamp();
	Bid bid = {.schema = catalog_schema(fcinfo)};
	Episode episode;
	Outcome outcome;

	refuse_reserved_scope(scope);
	bid.wanted.scope = utf8_to_text(scope);
	bid.wanted.id = utf8_to_text(arg_id(fcinfo, 1));
	bid.wanted.owner = utf8_to_text(arg_word(fcinfo, 2, "owner"));
	bid.wanted.rolname = cstring_to_text(GetUserNameFromId(GetUserId(), false));
	bid.name =
		(LockName){utf8_from_cstring(SCOPE_LEASE), whole_name(&bid.wanted)};
	bid.ttl = arg_ttl(fcinfo, 3);
	bid.deadline =
		deadline_after(started,
					   arg_timeout(fcinfo, 4, policy_timeout(&no_policy)));
	refuse_on_standby("a lease");
	PreventCommandIfReadOnly("coord_lease_acquire()");

	shmem_attach_if_possible();
	episode_begin(&episode, WAITER_LOCK, bid.name.scope, started);
	PG_TRY();
	{
		outcome = bid_until_deadline(&bid, &episode);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		episode_catch(&episode);
		PG_RE_THROW();
	}
	PG_END_TRY();
	episode_end(&episode, outcome);

	if (outcome != OUTCOME_GRANTED)
		PG_RETURN_NULL();
	stats_count_acquired(bid.name.scope, 1);
	lease_commit_durably();
	PG_RETURN_INT64(bid.wanted.token);
}

/* A call that takes a token.  It has no timeout_ms, so lock_timeout applies. */
typedef struct TokenCall
{
	int64 token;
	Duration timeout;
	TimestampTz deadline;
	Relation store;
} TokenCall;

static void
report_store_locked(const TokenCall *call)
{
	ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
			errmsg("could not reach lease " INT64_FORMAT ": timed out after %s",
				   call->token, duration_text(call->timeout)),
			errdetail(
				"Another transaction has locked its row or coord_lease_store."),
			errhint("Nothing was changed; try again."),
			errreason("coord_lock_timeout"));
}

static TokenCall
begin_token_call(FunctionCallInfo fcinfo, LOCKMODE store_mode)
{
	TokenCall call;

	arg_require(fcinfo, 0, "token");
	refuse_on_standby("a lease");
	call.token = PG_GETARG_INT64(0);
	call.timeout = LockTimeout > 0 ? LockTimeout * MSEC : FOREVER;
	call.deadline = deadline_after(GetCurrentTimestamp(), call.timeout);
	call.store =
		lease_store_open(catalog_schema(fcinfo), store_mode, call.deadline);
	if (call.store == NULL)
		report_store_locked(&call);
	return call;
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

/* Take one of a lease's locks; NULL, and no lock, if the lease is lost. */
static Hold *
lock_lease(const TokenCall *call, const char *scope, LOCKMODE mode)
{
	Lease *lease = lease_live_by_token(call->store, call->token);
	Request request;
	LockStep step;
	Outcome outcome;

	if (lease == NULL)
		return NULL;
	authorize(lease);

	request_one(&request, &step, scope, whole_name(lease), mode, false,
				call->timeout);
	outcome = acquire(&request);
	if (outcome != OUTCOME_GRANTED)
		report_not_acquired(&request, outcome);
	return step.hold;
}

/* The live lease, ready to be changed; or NULL. */
static Lease *
lock_for_change(const TokenCall *call)
{
	Hold *write = lock_lease(call, SCOPE_LEASE_WRITE, MODE_EXCLUSIVE);
	Lease *lease;

	if (write == NULL)
		return NULL;
	while ((lease = lease_live_by_token(call->store, call->token)) != NULL)
	{
		if (lease_lock_row(call->store, lease))
			return lease;
		if (GetCurrentTimestamp() >= call->deadline)
			report_store_locked(call);
		wait_briefly(ROW_RETRY);
	}
	holds_release(write);
	return NULL;
}

PG_FUNCTION_INFO_V1(dbcoord_lease_renew);
Datum
dbcoord_lease_renew(PG_FUNCTION_ARGS)
{
	Duration ttl = arg_ttl(fcinfo, 1);
	TokenCall call = begin_token_call(fcinfo, RowExclusiveLock);
	Lease *lease;

	PreventCommandIfReadOnly("coord_lease_renew()");
	lease = lock_for_change(&call);
	if (lease != NULL)
	{
		TimestampTz expires_at = GetCurrentTimestamp() + ttl;

		if (expires_at < lease->expires_at)
			lease_ring_at_commit(bell_key(lease));
		lease->expires_at = expires_at;
		lease_write(call.store, lease);
		lease_commit_durably();
	}
	table_close(call.store, NoLock);
	PG_RETURN_BOOL(lease != NULL);
}

/* It need not be durable: the next owner's commit flushes it too. */
PG_FUNCTION_INFO_V1(dbcoord_lease_release);
Datum
dbcoord_lease_release(PG_FUNCTION_ARGS)
{
	TokenCall call = begin_token_call(fcinfo, RowExclusiveLock);
	Lease *lease;

	PreventCommandIfReadOnly("coord_lease_release()");
	lease = lock_for_change(&call);
	if (lease != NULL)
	{
		lease_delete(call.store, lease);
		lease_ring_at_commit(bell_key(lease));
	}
	table_close(call.store, NoLock);
	PG_RETURN_BOOL(lease != NULL);
}

PG_FUNCTION_INFO_V1(dbcoord_lease_check);
Datum
dbcoord_lease_check(PG_FUNCTION_ARGS)
{
	TokenCall call = begin_token_call(fcinfo, AccessShareLock);

	if (lock_lease(&call, SCOPE_FENCE, MODE_SHARED) == NULL ||
		lease_live_by_token(call.store, call.token) == NULL)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("lease " INT64_FORMAT " is lost", call.token),
				errdetail("It has expired, or was released or taken away."),
				errhint(
					"Stop the work that it protected, and acquire it anew."),
				errreason("coord_lease_lost"));

	table_close(call.store, AccessShareLock);
	PG_RETURN_BOOL(true);
}
