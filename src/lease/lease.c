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
 * An attempt can be stopped by those locks, by a lock on the table, by a
 * transaction that is changing the row, or by a live owner.  It then gives back
 * all that it took, so a waiter holds up nobody, and the order of the locks
 * cannot cause a deadlock.  Those who wait for an owner stand in a line, which
 * the end of the releasing transaction's write lock wakes.
 *
 * Permit 3 of the leased semaphore export:7 is an ordinary lease, with the scope
 * "dbcoord.permit:export:3" and the id "7".  Only the choice of a number is new,
 * and that a semaphore's permits have one line, which is served in order.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/builtins.h"

#include "base/args.h"
#include "base/compat.h"
#include "core/grants.h"
#include "core/report.h"
#include "lease/durable.h"
#include "lease/lost.h"
#include "server/latest.h"
#include "server/owntable.h"
#include "server/timeouts.h"

/* A release by DELETE, or by a prepared transaction, wakes nobody. */
#define LONGEST_SLEEP (1000 * MSEC)

/* Nobody is woken when a transaction ends that only checked or tried a lease. */
#define SLEEP_WHILE_LOCKED (50 * MSEC)

#define MAX_WHOLE_NAME                                                         \
	((int) sizeof(PERMIT_PREFIX ":1024") + MAX_SCOPE_BYTES + MAX_ID_BYTES)

typedef struct LeaseCall
{
	Call call; /* must be first */
	Request locks[2];
	Oid schema;
	LOCKMODE store_mode;
	bool (*work)(
		struct LeaseCall *call); /* an attempt, once the store is open */
	Relation store;
	LockRef
		row_obstacle; /* where the store notes a lock that it could not get */
	Duration ttl;

	/* Of coord_lease_acquire: */
	Lease wanted;
	Utf8 name;

	/* Of coord_semaphore_lease, as well: */
	int permits;
	const char *prefix; /* its permits' scopes, up to their numbers */

	/* Of the others: */
	int64 token;
	bool live;
} LeaseCall;

/* "scope:id", which is the id of the lease's locks. */
static Utf8
whole_name(const Lease *lease)
{
	char *joined = psprintf("%s:%s", text_to_cstring(lease->scope),
							text_to_cstring(lease->id));
	Utf8 name = utf8_from_server_cstring(joined);

	/* Only a row that was written by SQL can fail this. */
	if (name.len > MAX_WHOLE_NAME)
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

static bool
is_anothers(const Lease *live, const Lease *wanted)
{
	return live != NULL && !(same_text(live->owner, wanted->owner) &&
							 same_text(live->rolname, wanted->rolname));
}

static LOCKTAG
lock_tag(const LockName *name)
{
	return tag_from_key(name_key(name));
}

/* Take one of a lease's locks, or note it as the obstacle. */
static bool
take(LeaseCall *call, const char *scope, Utf8 name, LOCKMODE mode)
{
	LockName lock = {utf8_from_cstring(scope), name};

	call_add(&call->call, &lock, lock_tag(&lock), mode);
	return call_take_next(&call->call);
}

/* The whole name or, for a permit, the same without its number. */
static LockName
awaited_name(const Lease *lease)
{
	char *scope = text_to_cstring(lease->scope);
	Lease awaited = *lease;

	if (strncmp(scope, PERMIT_PREFIX, strlen(PERMIT_PREFIX)) == 0)
		awaited.scope =
			cstring_to_text_with_len(scope,
									 (int) (strrchr(scope, ':') - scope));
	return (LockName){utf8_from_cstring(SCOPE_LEASE), whole_name(&awaited)};
}

/* A plain lease's goes by its write lock, whose key is at hand. */
static Line
line_of(const Lease *lease)
{
	LOCKTAG tag = lock_tag(&(LockName){utf8_from_cstring(SCOPE_LEASE_WRITE),
									   awaited_name(lease).id});

	return line_for(&tag);
}

/* The line is woken when the write lock ends, which is the call's first lock. */
static void
wake_line_at_commit(LeaseCall *call, const Lease *lease)
{
	call->locks[0].line = line_of(lease);
}

/* Only a head of the line need wake when the time is up. */
static Duration
patience_until(TimestampTz expires_at, bool is_head)
{
	TimestampTz now = GetCurrentTimestamp();

	return is_head && expires_at < now + LONGEST_SLEEP
			   ? duration_between(now, expires_at)
			   : LONGEST_SLEEP;
}

static void
await_owner(LeaseCall *call, Duration patience)
{
	LockName name = awaited_name(&call->wanted);

	call->call.line = line_of(&call->wanted);
	call_blocked(&call->call, &name,
				 (LockRef){lock_tag(&name), MODE_EXCLUSIVE});
	call->call.obstacle.queue = false;
	call->call.obstacle.patience = patience;
}

/* The rows are a copy of the publisher's, which our locks do not reach. */
static void
refuse_on_subscriber(Relation store)
{
	const char *subscription = own_table_subscription(store);

	if (subscription != NULL)
		ereport(
			ERROR, errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
			errmsg(
				"cannot use leases while subscription \"%s\" replicates them to this database",
				subscription),
			errdetail("A lease here would exclude nobody on the publisher."),
			errhint("Connect to the publisher, or disable the subscription."));
}

static bool
attempt_with_store(Call *generic)
{
	LeaseCall *call = (LeaseCall *) generic;
	bool done = false;

	/* The calling statement may itself have changed the table. */
	CommandCounterIncrement();

	call->row_obstacle.mode = NoLock;
	call->store =
		lease_store_open(call->schema, call->store_mode, &call->row_obstacle);
	if (call->store != NULL)
	{
		refuse_on_subscriber(call->store);
		done = call->work(call);
		table_close(call->store, call->store_mode);
	}
	if (call->row_obstacle.mode != NoLock)
		call_blocked(generic,
					 &(LockName){generic->scope,
								 utf8_from_cstring(LEASE_STORE)},
					 call->row_obstacle);
	return done;
}

static Outcome
run(LeaseCall *call, FunctionCallInfo fcinfo, Duration timeout)
{
	call->schema = own_schema(fcinfo);
	call_init(&call->call, WAITER_LOCK, utf8_from_cstring(SCOPE_LEASE),
			  call->locks, false, timeout);
	call->call.restarts = true;
	call->call.range = Max(call->permits, 1);

	/* The locks must last as long as the row, and a cursor's end if it fails. */
	call->call.owner = CurTransactionResourceOwner;
	return call_run(&call->call, attempt_with_store);
}

static bool
extend(LeaseCall *call, Lease *live)
{
	TimestampTz wanted = GetCurrentTimestamp() + call->ttl;

	if (!lease_lock_row(call->store, live, &call->row_obstacle))
		return false;
	lease_set_expiry(call->store, live, Max(live->expires_at, wanted));
	call->wanted.token = live->token;
	return true;
}

static bool
try_acquire(LeaseCall *call)
{
	Lease *wanted = &call->wanted;
	Lease *live = lease_live_named(call->store, wanted->scope, wanted->id);
	List *rows = NIL;
	bool done;

	if (!is_anothers(live, wanted))
	{
		if (!take(call, SCOPE_LEASE_WRITE, call->name, MODE_EXCLUSIVE))
			return false;
		rows = lease_all_named(call->store, wanted->scope, wanted->id);
		live = lease_first_live(rows);
	}
	if (is_anothers(live, wanted))
	{
		await_owner(call, patience_until(live->expires_at,
										 line_is_my_turn(line_of(wanted))));
		return false;
	}

	done = live != NULL ? extend(call, live)
						: take(call, SCOPE_FENCE, call->name, MODE_EXCLUSIVE) &&
							  lease_create(call->store, wanted, call->ttl, rows,
										   &call->row_obstacle);
	if (done)
		lease_remember(call->store, wanted);
	call->call.guards_reads = live == NULL && call->permits == 0;
	return done;
}

static void
want_permit(LeaseCall *call, int number)
{
	call->wanted.scope =
		cstring_to_text(psprintf("%s%d", call->prefix, number));
	call->name = whole_name(&call->wanted);
}

/* The live leases among a semaphore's permits, by number. */
static Lease **
live_permits(LeaseCall *call)
{
	Lease **live = palloc0((call->permits + 1) * sizeof(Lease *));
	ListCell *cell;

	foreach(cell, lease_all_permits(call->store, call->prefix, call->wanted.id))
	{
		Lease *lease = lfirst(cell);
		long number =
			strtol(text_to_cstring(lease->scope) + strlen(call->prefix), NULL,
				   10);

		if (number >= 1 && number <= call->permits && lease_is_live(lease))
			live[number] = lease;
	}
	return live;
}

/* An owner has one permit at most, so a call whose answer was lost can be repeated. */
static bool
try_acquire_permit(LeaseCall *call)
{
	Lease **live = live_permits(call);
	Duration patience = LONGEST_SLEEP;
	bool tentatively;
	int promised;

	for (int number = 1; number <= call->permits; number++)
	{
		if (live[number] != NULL && !is_anothers(live[number], &call->wanted))
		{
			want_permit(call, number);
			return try_acquire(call);
		}
	}

	want_permit(call, 1);
	promised = line_promised(line_of(&call->wanted), &tentatively);
	for (int number = promised + 1; number <= call->permits; number++)
	{
		if (live[number] != NULL)
		{
			patience =
				Min(patience, patience_until(live[number]->expires_at, true));
			continue;
		}
		want_permit(call, number);
		if (try_acquire(call))
			return true;

		/* To wait for this number's lock would be to miss the others. */
		call_give_back(&call->call);
		call->row_obstacle.mode = NoLock;
		patience = Min(patience, SLEEP_WHILE_LOCKED);
	}
	await_owner(call, patience);
	return false;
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

/* The arguments are the scope and the id, and from owner_arg on the rest. */
static Datum
acquire(LeaseCall *call, FunctionCallInfo fcinfo, int owner_arg,
		const char *function)
{
	Lease *wanted = &call->wanted;
	Utf8 scope = arg_scope(fcinfo, 0);
	Duration timeout;

	refuse_reserved_scope(scope);
	wanted->scope = utf8_to_text(scope);
	wanted->id = utf8_to_text(arg_id(fcinfo, 1));
	wanted->owner = utf8_to_text(arg_word(fcinfo, owner_arg, "owner"));
	wanted->rolname = cstring_to_text(GetUserNameFromId(GetUserId(), false));
	if (call->permits > 0)
		call->prefix =
			psprintf(PERMIT_PREFIX "%s:", text_to_cstring(wanted->scope));
	else
		call->name = whole_name(wanted);
	call->ttl = arg_ttl(fcinfo, owner_arg + 1);
	timeout = arg_timeout(fcinfo, owner_arg + 2, policy_timeout(&no_policy));
	check_can_lock("a lease");
	PreventCommandIfReadOnly(function);

	if (!grants_refresh(&timeout, true))
		PG_RETURN_NULL();
	grants_check(scope);
	if (run(call, fcinfo, timeout) != OUTCOME_GRANTED)
		PG_RETURN_NULL();
	stats_count_acquired(utf8_from_cstring(SCOPE_LEASE));
	lease_commit_durably();
	PG_RETURN_INT64(wanted->token);
}

PG_FUNCTION_INFO_V1(dbcoord_lease_acquire);
Datum
dbcoord_lease_acquire(PG_FUNCTION_ARGS)
{
	LeaseCall call = {.store_mode = RowExclusiveLock, .work = try_acquire};

	return acquire(&call, fcinfo, 2, "coord_lease_acquire()");
}

PG_FUNCTION_INFO_V1(dbcoord_semaphore_lease);
Datum
dbcoord_semaphore_lease(PG_FUNCTION_ARGS)
{
	LeaseCall call = {.store_mode = RowExclusiveLock,
					  .work = try_acquire_permit,
					  .permits = arg_permits(fcinfo, 2)};

	return acquire(&call, fcinfo, 3, "coord_semaphore_lease()");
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
 * Take one of the locks of a token's lease, and set call->live.  On success
 * *lease is the row as it is under that lock, or NULL if the lease is lost.
 */
static bool
lock_lease(LeaseCall *call, const char *scope, LOCKMODE mode, Lease **lease)
{
	Lease *seen = lease_by_token(call->store, call->token);

	*lease = NULL;
	call->live = seen != NULL && lease_is_live(seen);
	if (!call->live)
		return true;

	authorize(seen);
	lease_remember(call->store, seen);
	if (!take(call, scope, whole_name(seen), mode))
		return false;

	/* A new version could have another name or role: start again. */
	if (!latest_has_version(call->store, &seen->tid) || !lease_is_live(seen))
		return false;
	*lease = seen;
	return true;
}

/* The same, for a call that is to change the row. */
static bool
lock_for_change(LeaseCall *call, Lease **lease)
{
	return lock_lease(call, SCOPE_LEASE_WRITE, MODE_EXCLUSIVE, lease) &&
		   (*lease == NULL ||
			lease_lock_row(call->store, *lease, &call->row_obstacle));
}

static bool
try_renew(LeaseCall *call)
{
	Lease *lease;

	if (!lock_for_change(call, &lease))
		return false;
	if (lease != NULL)
	{
		TimestampTz expires_at = GetCurrentTimestamp() + call->ttl;

		grants_check(utf8_from_server_cstring(
			lease_users_scope(text_to_cstring(lease->scope))));
		if (expires_at < lease->expires_at)
			wake_line_at_commit(call, lease);
		lease_set_expiry(call->store, lease, expires_at);
		lease_commit_durably();
	}
	return true;
}

/* A release need not be durable: the next owner's commit flushes it too. */
static bool
try_release(LeaseCall *call)
{
	Lease *lease;

	if (!lock_for_change(call, &lease))
		return false;
	if (lease != NULL)
	{
		lease_delete(call->store, lease);
		wake_line_at_commit(call, lease);
	}
	return true;
}

static bool
try_check(LeaseCall *call)
{
	Lease *lease;

	return lock_lease(call, SCOPE_FENCE, MODE_SHARED, &lease);
}

/*
 * Run a call that takes a token, and return whether the lease was live.  It has
 * no timeout_ms, so lock_timeout applies.
 */
static bool
use_token(LeaseCall *call, FunctionCallInfo fcinfo, const char *verb)
{
	Duration timeout = timeouts_lock();
	Outcome outcome;

	arg_require(fcinfo, 0, "token");
	call->token = PG_GETARG_INT64(0);
	check_can_lock("a lease");
	if (call->store_mode != AccessShareLock && XactReadOnly)
		PreventCommandIfReadOnly(psprintf("coord_lease_%s()", verb));

	if (call->work == try_renew)
		(void) grants_refresh(&timeout, false);
	outcome = run(call, fcinfo, timeout);
	if (outcome != OUTCOME_GRANTED)
		report_refusal(&call->call.contention, outcome,
					   (Refusal){verb,
								 psprintf("lease " INT64_FORMAT, call->token),
								 timeout,
								 .hint = "Nothing was changed; try again."});
	return call->live;
}

PG_FUNCTION_INFO_V1(dbcoord_lease_renew);
Datum
dbcoord_lease_renew(PG_FUNCTION_ARGS)
{
	LeaseCall call = {.store_mode = RowExclusiveLock,
					  .work = try_renew,
					  .ttl = arg_ttl(fcinfo, 1)};

	PG_RETURN_BOOL(use_token(&call, fcinfo, "renew"));
}

PG_FUNCTION_INFO_V1(dbcoord_lease_release);
Datum
dbcoord_lease_release(PG_FUNCTION_ARGS)
{
	LeaseCall call = {.store_mode = RowExclusiveLock, .work = try_release};

	PG_RETURN_BOOL(use_token(&call, fcinfo, "release"));
}

PG_FUNCTION_INFO_V1(dbcoord_lease_check);
Datum
dbcoord_lease_check(PG_FUNCTION_ARGS)
{
	LeaseCall call = {.store_mode = AccessShareLock, .work = try_check};

	if (!use_token(&call, fcinfo, "check"))
		report_lease_lost(call.schema, call.token);
	PG_RETURN_BOOL(true);
}
