/*
 * schedule.c
 *	  Work that one caller does in each period.
 *
 * A schedule's row has the start of the last period that was claimed.  As for a
 * step, a claim is a lock and a write that end together.  Unlike there, nobody
 * waits for a claim: whoever finds the lock taken is not the one.
 *
 * Periods have a fixed length.  They follow a time zone's clock because callers
 * move the origin, so the row's period may overlap the caller's: see follows().
 *
 * A DBA's work on the table is waited for, under lock_timeout.  To answer false
 * then would skip the period on every replica.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/snapmgr.h"

#include "base/args.h"
#include "core/report.h"
#include "server/latest.h"
#include "server/rowlock.h"
#include "server/timeouts.h"
#include "server/write.h"

/* A call that comes a tenth of a period early, up to this, counts for it. */
#define MAX_EARLY (5000 * MSEC)

/* More than any zone's clock changes by. */
#define MAX_SHIFT (150 * USECS_PER_MINUTE)

enum
{
	COLUMN_NAME,
	COLUMN_PERIOD_START,
	COLUMN_RUN_AT,
	COLUMN_RUN_BY,
	NCOLUMNS
};

static const TableShape shape = {"coord_schedules", NCOLUMNS,
								 (const Oid[]){TEXTOID, TIMESTAMPTZOID,
											   TIMESTAMPTZOID, TEXTOID}};

typedef struct DueCall
{
	Call call; /* must be first */
	Request lock;
	Oid relid;
	Datum key;
	LockName name;
	Duration every;
	Duration early;
	TimestampTz now; /* and "early" later */
	TimestampTz period_start;
	bool due;
} DueCall;

/* A day is 24 hours, so that the session's time zone plays no part. */
static Duration
arg_every(FunctionCallInfo fcinfo, int n)
{
	const Interval *every;
	double ms;

	arg_require(fcinfo, n, "every");
	every = PG_GETARG_INTERVAL_P(n);
	if (every->month != 0)
		ereport(
			ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("every must not have months or years"),
			errhint(
				"For a calendar month, call coord_once with the month in the step's name."));

	ms = duration_to_ms(USECS_PER_DAY) * every->day +
		 duration_to_ms(every->time);
	if (every->day < 0 || every->time < 0 || ms == 0 || ms > MAX_DURATION_MS)
		ereport(
			ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg(
				"every must be more than 0 and at most 31 years, with no negative part"));
	return every->day * USECS_PER_DAY + every->time;
}

static TimestampTz
arg_origin(FunctionCallInfo fcinfo, int n)
{
	arg_require(fcinfo, n, "origin");
	if (TIMESTAMP_NOT_FINITE(PG_GETARG_TIMESTAMPTZ(n)))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("origin must be finite"));
	return PG_GETARG_TIMESTAMPTZ(n);
}

/* The origin may lie ahead, and C's remainder keeps the sign. */
static TimestampTz
period_at(TimestampTz now, Duration every, TimestampTz origin)
{
	Duration into = (now - origin % every) % every;

	return now - (into < 0 ? into + every : into);
}

/* Is the caller's period a later one than that of the last run? */
static bool
follows(const DueCall *due, TimestampTz start, TimestampTz run_at)
{
	Duration shift = Min(due->every / 5 * 3, MAX_SHIFT);
	Duration day = Min(due->every, USECS_PER_DAY);
	Duration gap;

	if (start >= due->period_start || start <= due->period_start - due->every)
		return start < due->period_start;

	/* The periods overlap.  Time zones explain that up to a day either way. */
	gap = due->period_start - start;
	if (gap >= day && gap <= due->every - day)
		return true;

	/* A run that lies in both counts, unless a clock change has put it there. */
	if (run_at >= due->period_start - due->early &&
		run_at > due->now - (due->every - shift))
		return false;

	/*
	 * A period may be cut short by a clock change, but no further, or replicas in
	 * two zones would each have a run.  One with the default origin, which is 0,
	 * gives way once it is over, so that no run is lost in a move to local time.
	 */
	return gap >= day - shift ||
		   (start % due->every == 0 && start <= due->now - due->every);
}

static void
begin_scan(LatestScan *scan, Relation table, Datum key)
{
	ScanKeyData entry;

	ScanKeyInit(&entry, COLUMN_NAME + 1, BTEqualStrategyNumber, F_TEXTEQ, key);
	latest_begin(scan, table, "coord_schedules_pkey", 1, &entry);
}

/*
 * Is the period still to be claimed?  *tid is set to the row, if there is one.
 *
 * The statement that has claimed it goes on being told so, or a condition in its
 * WHERE clause would hold for one row only.  Its snapshot hides its own write.
 */
static bool
is_open(DueCall *due, Relation table, ItemPointer tid)
{
	LatestScan scan;
	HeapTuple row;
	bool open = true;

	ItemPointerSetInvalid(tid);
	begin_scan(&scan, table, due->key);
	if ((row = latest_next(&scan)) != NULL)
	{
		Datum values[NCOLUMNS];
		bool nulls[NCOLUMNS];

		for (int i = COLUMN_PERIOD_START; i <= COLUMN_RUN_AT; i++)
			values[i] =
				heap_getattr(row, i + 1, RelationGetDescr(table), &nulls[i]);
		*tid = row->t_self;
		open = nulls[COLUMN_PERIOD_START] || nulls[COLUMN_RUN_AT] ||
			   follows(due, DatumGetTimestampTz(values[COLUMN_PERIOD_START]),
					   DatumGetTimestampTz(values[COLUMN_RUN_AT]));
		due->due = !open && ActiveSnapshotSet() &&
				   TransactionIdIsCurrentTransactionId(
					   HeapTupleHeaderGetXmin(row->t_data)) &&
				   !latest_visible_to(&scan, GetActiveSnapshot());
	}
	latest_end(&scan);
	return open;
}

static bool
blocked_by_dba(DueCall *due, LockRef lock)
{
	call_blocked(&due->call,
				 &(LockName){due->name.scope, utf8_from_cstring(shape.name)},
				 lock);
	return false;
}

/* Make sure that writing the row, old or new, will not wait. */
static bool
reserve_row(DueCall *due, Relation table, ItemPointer tid)
{
	LatestScan scan;
	TransactionId inserter;
	RowUsers users;

	if (ItemPointerIsValid(tid))
	{
		if (row_lock(table, tid, false) == TM_Ok)
			return true;
		users = row_users(table, tid);
		return users.others && blocked_by_dba(due, users.end_of_other);
	}

	begin_scan(&scan, table, due->key);
	inserter = latest_find_inserter(&scan);
	latest_end(&scan);
	if (TransactionIdIsValid(inserter))
		return blocked_by_dba(due, end_of_transaction(inserter));

	/* An inserter may have committed since we last looked. */
	return is_open(due, table, tid) && !ItemPointerIsValid(tid);
}

static void
record(DueCall *due, Relation table, ItemPointer tid)
{
	Datum values[NCOLUMNS] = {
		[COLUMN_NAME] = due->key,
		[COLUMN_PERIOD_START] = TimestampTzGetDatum(due->period_start),
		[COLUMN_RUN_AT] = TimestampTzGetDatum(GetCurrentTimestamp()),
		[COLUMN_RUN_BY] =
			CStringGetTextDatum(GetUserNameFromId(GetUserId(), false)),
	};

	if (ItemPointerIsValid(tid))
		row_update(table, tid,
				   COLUMN_BIT(COLUMN_PERIOD_START) | COLUMN_BIT(COLUMN_RUN_AT) |
					   COLUMN_BIT(COLUMN_RUN_BY),
				   values, NULL);
	else
		row_insert(table, &shape, values, NULL);
}

static bool
claim_if_open(DueCall *due, Relation table)
{
	Call *call = &due->call;
	ItemPointerData tid;

	if (!is_open(due, table, &tid))
		return true;
	PreventCommandIfReadOnly("coord_due()");

	call_add(call, &due->name, tag_from_key(name_key(&due->name)),
			 MODE_EXCLUSIVE);
	if (!call_take_next(call))
		return true;

	/* If it was claimed meanwhile, the next attempt finds that without a lock. */
	if (!is_open(due, table, &tid) || !reserve_row(due, table, &tid))
		return false;
	record(due, table, &tid);
	due->due = true;
	return true;
}

static bool
attempt_due(Call *call)
{
	DueCall *due = (DueCall *) call;
	LockRef lock;
	Relation table;
	bool done;

	/* The calling statement may itself have changed the table. */
	CommandCounterIncrement();

	table = own_table_try_open(due->relid, RowExclusiveLock, &shape, &lock);
	if (table == NULL)
		return blocked_by_dba(due, lock);
	done = claim_if_open(due, table);
	table_close(table, RowExclusiveLock);
	return done;
}

PG_FUNCTION_INFO_V1(dbcoord_due);
Datum
dbcoord_due(PG_FUNCTION_ARGS)
{
	DueCall due = {.name = {utf8_from_cstring(SCOPE_SCHEDULE),
							arg_word(fcinfo, 0, "name")}};
	Call *call = &due.call;
	AclResult allowed;
	Outcome outcome;

	due.key = PointerGetDatum(PG_GETARG_TEXT_PP(0));
	due.every = arg_every(fcinfo, 1);
	due.early = Min(due.every / 10, MAX_EARLY);
	due.now = GetCurrentTimestamp() + due.early;
	due.period_start = period_at(due.now, due.every, arg_origin(fcinfo, 2));
	call_init(call, WAITER_LOCK, due.name.scope, &due.lock, false,
			  timeouts_lock());
	call->restarts = true;

	/* The lock must last as long as the write, and a cursor's end if it fails. */
	call->owner = CurTransactionResourceOwner;

	due.relid = own_relation(own_schema(fcinfo), shape.name);
	allowed = pg_class_aclcheck(due.relid, GetUserId(), ACL_INSERT);
	check_can_lock("a schedule's period");
	if (allowed != ACLCHECK_OK)
		aclcheck_error(allowed, OBJECT_TABLE, shape.name);

	outcome = call_run(call, attempt_due);
	if (outcome != OUTCOME_GRANTED)
		report_refusal(&call->contention, outcome,
					   (Refusal){"lock",
								 label_quoted(&call->contention.waiter.label),
								 call->timeout});
	PG_RETURN_BOOL(due.due);
}
