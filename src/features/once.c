/*
 * once.c
 *	  Steps that one transaction does, once.
 *
 * A claim is a lock on the step and a row in coord_steps, and the two end
 * together: a commit keeps the row and a rollback does not.  Whoever gets the
 * lock next looks at the table again.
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
#include "utils/resowner.h"
#include "utils/snapmgr.h"

#include "base/args.h"
#include "core/report.h"
#include "server/callsite.h"
#include "server/catalog.h"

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

/* Keeps no lock on the table: one that waits must not hold up DDL. */
static StepState
look_up(Oid relid, Datum step)
{
	Relation table = catalog_open(relid, AccessShareLock, &shape);
	StepState state;
	ScanKeyData key;
	LatestScan scan;
	HeapTuple tuple;

	ScanKeyInit(&key, 1, BTEqualStrategyNumber, F_TEXTEQ, step);
	latest_begin(&scan, table, "coord_steps_pkey", 1, &key);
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
	table_close(table, AccessShareLock);
	return state;
}

static void
record(Oid relid, Datum step)
{
	Relation table;
	Datum values[] = {step, TimestampTzGetDatum(GetCurrentTimestamp()),
					  CStringGetTextDatum(
						  GetUserNameFromId(GetUserId(), false))};

	PreventCommandIfReadOnly("coord_once()");
	table = catalog_open(relid, RowExclusiveLock, &shape);
	catalog_store(table, &shape, NULL, values);
	table_close(table, NoLock);
}

static StepState
claim(Oid relid, Datum step, Utf8 name, Duration timeout)
{
	Request request;
	LockStep lock;
	Outcome outcome;
	StepState state;

	request_one(&request, &lock, SCOPE_ONCE, name, MODE_EXCLUSIVE, false,
				timeout);
	outcome = acquire(&request);
	if (outcome != OUTCOME_GRANTED)
		report_not_acquired(&request, outcome);

	state = look_up(relid, step);
	if (state == STEP_OPEN)
	{
		record(relid, step);
		return STEP_CLAIMED_HERE;
	}

	/* Let the other waiters learn the same before our transaction ends. */
	holds_release(lock.hold);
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

	state = look_up(relid, step);
	if (state == STEP_OPEN)
	{
		ResourceOwner owner = CurrentResourceOwner;

		/* For the release of the lock, and for the table's: see holds.c. */
		CurrentResourceOwner = CurTransactionResourceOwner;
		state = claim(relid, step, name, timeout);
		CurrentResourceOwner = owner;
	}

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
	(void) arg_word(fcinfo, 0, "step");
	PG_RETURN_BOOL(look_up(catalog_lookup(catalog_schema(fcinfo), shape.name),
						   PointerGetDatum(PG_GETARG_TEXT_PP(0))) == STEP_DONE);
}
