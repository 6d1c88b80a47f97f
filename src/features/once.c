/*
 * once.c
 *	  Steps that one transaction does, once.
 *
 * A claim is a lock on the step and a row in coord_steps, and the two end
 * together: a commit keeps the row and a rollback does not.  Whoever gets the
 * lock next looks at the table again.
 *
 * A DBA's work on the table takes no such lock.  We wait for it in the same way
 * all the same, so that the call's one deadline covers it.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"

#include "base/args.h"
#include "core/report.h"
#include "server/callsite.h"
#include "server/catalog.h"
#include "server/rowlock.h"

static const TableShape shape = {"coord_steps", 3,
								 (const Oid[]){TEXTOID, TIMESTAMPTZOID,
											   TEXTOID}};

typedef enum StepState
{
	STEP_OPEN,
	STEP_DONE,		   /* as the calling statement sees it */
	STEP_DONE_UNSEEN,  /* committed after the statement's snapshot */
	STEP_CLAIMED_HERE, /* by the calling statement */
} StepState;

/* A call of coord_once. */
typedef struct StepCall
{
	Oid relid;
	Datum step;
	Utf8 name;
	Duration timeout;
	TimestampTz deadline;
} StepCall;

/* Take a lock in what is left of the call's time, or raise. */
static Hold *
take(const StepCall *call, const LockName *name, LockRef lock)
{
	Duration left = call->timeout;
	Request request;
	LockStep step;
	Outcome outcome;

	if (left != 0 && left != FOREVER)
		left = Max(call->deadline - GetCurrentTimestamp(), 1);
	request_init(&request, name->scope, &step, false, left);
	request_add(&request, name, lock.tag, lock.mode, false);

	outcome = acquire(&request);
	if (outcome != OUTCOME_GRANTED)
	{
		request.timeout = call->timeout; /* for the message */
		report_not_acquired(&request, outcome);
	}
	return step.hold;
}

static Hold *
take_obstacle(const StepCall *call, LockRef lock)
{
	LockName name = {utf8_from_cstring(SCOPE_ONCE),
					 utf8_from_cstring(shape.name)};

	return take(call, &name, lock);
}

static void
begin_scan(LatestScan *scan, Relation table, Datum step)
{
	ScanKeyData key;

	ScanKeyInit(&key, 1, BTEqualStrategyNumber, F_TEXTEQ, step);
	latest_begin(scan, table, "coord_steps_pkey", 1, &key);
}

/* In RowExclusiveLock mode, which also waits out DDL on the table's index. */
static Relation
open_steps(const StepCall *call)
{
	LockRef lock = {.mode = RowExclusiveLock};
	Hold *awaited;
	Relation table;

	if (ConditionalLockRelationOid(call->relid, lock.mode))
		return catalog_open(call->relid, NoLock, &shape);

	SET_LOCKTAG_RELATION(lock.tag, MyDatabaseId, call->relid);
	awaited = take_obstacle(call, lock);
	table = catalog_open(call->relid, lock.mode, &shape);
	holds_release(awaited);
	return table;
}

/* The same, once no open transaction has inserted the step by hand. */
static Relation
open_without_inserter(const StepCall *call)
{
	for (;;)
	{
		Relation table = open_steps(call);
		LatestScan scan;
		TransactionId inserter;

		begin_scan(&scan, table, call->step);
		inserter = latest_find_inserter(&scan);
		latest_end(&scan);
		if (!TransactionIdIsValid(inserter))
			return table;

		table_close(table, RowExclusiveLock);
		holds_release(take_obstacle(call, end_of_transaction(inserter)));
	}
}

static StepState
look_up(Relation table, Datum step)
{
	StepState state;
	LatestScan scan;
	HeapTuple tuple;

	begin_scan(&scan, table, step);
	tuple = latest_next(&scan);

	/* A statement's snapshot hides the rows that it has itself inserted. */
	if (tuple == NULL)
		state = STEP_OPEN;
	else if (!ActiveSnapshotSet() ||
			 latest_visible_to(&scan, GetActiveSnapshot()))
		state = STEP_DONE;
	else if (TransactionIdIsCurrentTransactionId(
				 HeapTupleHeaderGetXmin(tuple->t_data)))
		state = STEP_CLAIMED_HERE;
	else
		state = STEP_DONE_UNSEEN;

	latest_end(&scan);
	return state;
}

static void
record(Relation table, Datum step)
{
	Datum values[] = {step, TimestampTzGetDatum(GetCurrentTimestamp()),
					  CStringGetTextDatum(
						  GetUserNameFromId(GetUserId(), false))};

	PreventCommandIfReadOnly("coord_once()");
	catalog_store(table, &shape, NULL, values);
}

/* Claim the step if it is open.  Only a claim keeps a lock on the table. */
static StepState
claim(const StepCall *call)
{
	LockName name = {utf8_from_cstring(SCOPE_ONCE), call->name};
	Relation table = open_steps(call);
	StepState state = look_up(table, call->step);
	Hold *hold;

	table_close(table, RowExclusiveLock);
	if (state != STEP_OPEN)
		return state;

	hold = take(call, &name,
				(LockRef){tag_from_key(name_key(&name)), MODE_EXCLUSIVE});
	table = open_without_inserter(call);
	state = look_up(table, call->step);
	if (state == STEP_OPEN)
	{
		record(table, call->step);
		table_close(table, NoLock);
		return STEP_CLAIMED_HERE;
	}

	/* Let the other waiters learn the same before our transaction ends. */
	table_close(table, RowExclusiveLock);
	holds_release(hold);
	return state;
}

PG_FUNCTION_INFO_V1(dbcoord_once);
Datum
dbcoord_once(PG_FUNCTION_ARGS)
{
	Utf8 name = arg_word(fcinfo, 0, "step");
	Datum step = PointerGetDatum(PG_GETARG_TEXT_PP(0));
	Duration timeout = arg_timeout(fcinfo, 1, FOREVER);
	Oid relid = catalog_lookup(catalog_schema(fcinfo), shape.name);
	AclResult allowed = pg_class_aclcheck(relid, GetUserId(), ACL_INSERT);
	ResourceOwner owner = CurrentResourceOwner;
	StepState state;

	check_can_lock("a step");
	if (allowed != ACLCHECK_OK)
		aclcheck_error(allowed, OBJECT_TABLE, shape.name);
	if (callsite_is_whole_transaction(fcinfo))
		ereport(ERROR, errcode(ERRCODE_NO_ACTIVE_SQL_TRANSACTION),
				errmsg(
					"coord_once alone can only be used in a transaction block"),
				errdetail("The step would be recorded before it is done."),
				errhint("Call it after BEGIN, and do the step before COMMIT."));

	/* The locks must last as long as the row, and a cursor's end if it fails. */
	CurrentResourceOwner = CurTransactionResourceOwner;
	state = claim(&(StepCall){relid, step, name, timeout,
							  deadline_after(GetCurrentTimestamp(), timeout)});
	CurrentResourceOwner = owner;

	if (state == STEP_DONE_UNSEEN && IsolationUsesXactSnapshot())
		ereport(
			ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			errmsg(
				"could not serialize access: step %s was done after this transaction's snapshot",
				id_quoted(name)),
			errhint("Retry the transaction."));
	PG_RETURN_BOOL(state == STEP_CLAIMED_HERE);
}

/* True only if the caller can also see what the step did. */
PG_FUNCTION_INFO_V1(dbcoord_step_done);
Datum
dbcoord_step_done(PG_FUNCTION_ARGS)
{
	Relation table;
	StepState state;

	(void) arg_word(fcinfo, 0, "step");
	table = catalog_open(catalog_lookup(catalog_schema(fcinfo), shape.name),
						 AccessShareLock, &shape);
	state = look_up(table, PointerGetDatum(PG_GETARG_TEXT_PP(0)));
	table_close(table, AccessShareLock);
	PG_RETURN_BOOL(state == STEP_DONE);
}
