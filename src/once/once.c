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
#include "tcop/utility.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"

#include "base/args.h"
#include "core/protect.h"
#include "core/report.h"
#include "server/callsite.h"
#include "server/latest.h"
#include "server/rowlock.h"
#include "server/write.h"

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

typedef struct StepCall
{
	Call call; /* must be first */
	Request lock;
	Oid relid;
	Datum step;
	LockName name;
	StepState state;
} StepCall;

static void
begin_scan(LatestScan *scan, Relation table, Datum step)
{
	ScanKeyData key;

	ScanKeyInit(&key, 1, BTEqualStrategyNumber, F_TEXTEQ, step);
	latest_begin(scan, table, "coord_steps_pkey", 1, &key);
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
	row_insert(table, &shape, values, NULL);
}

static bool
blocked_by_dba(StepCall *once, LockRef lock)
{
	call_blocked(&once->call,
				 &(LockName){once->name.scope, utf8_from_cstring(shape.name)},
				 lock);
	return false;
}

/* Another's open transaction that has inserted the step by hand. */
static TransactionId
find_inserter(Relation table, Datum step)
{
	LatestScan scan;
	TransactionId inserter;

	begin_scan(&scan, table, step);
	inserter = latest_find_inserter(&scan);
	latest_end(&scan);
	return inserter;
}

static bool
claim_if_open(StepCall *once, Relation table)
{
	Call *call = &once->call;
	TransactionId inserter;

	once->state = look_up(table, once->step);
	if (once->state != STEP_OPEN)
		return true;

	call_add(call, &once->name, tag_from_key(name_key(&once->name)),
			 MODE_EXCLUSIVE);
	if (!call_take_next(call))
		return false;
	inserter = find_inserter(table, once->step);
	if (TransactionIdIsValid(inserter))
		return blocked_by_dba(once, end_of_transaction(inserter));

	/* If it was done meanwhile, the next attempt finds that without a lock. */
	if (look_up(table, once->step) != STEP_OPEN)
		return false;

	record(table, once->step);
	once->state = STEP_CLAIMED_HERE;
	return true;
}

/* RowExclusiveLock also waits out DDL on the table's index. */
static bool
attempt_step(Call *call)
{
	StepCall *once = (StepCall *) call;
	LockRef lock;
	Relation table =
		own_table_try_open(once->relid, RowExclusiveLock, &shape, &lock);
	bool done;

	if (table == NULL)
		return blocked_by_dba(once, lock);
	done = claim_if_open(once, table);
	table_close(table, RowExclusiveLock);
	return done;
}

PG_FUNCTION_INFO_V1(dbcoord_once);
Datum
dbcoord_once(PG_FUNCTION_ARGS)
{
	StepCall once;
	Call *call = &once.call;
	AclResult allowed;
	bool alone;
	Outcome outcome;

	once.name =
		(LockName){utf8_from_cstring(SCOPE_ONCE), arg_word(fcinfo, 0, "step")};
	once.step = PointerGetDatum(PG_GETARG_TEXT_PP(0));
	call_init(call, WAITER_LOCK, once.name.scope, &once.lock, false,
			  arg_timeout(fcinfo, 1, FOREVER));
	call->restarts = true;

	/* The locks must last as long as the row, and a cursor's end if it fails. */
	call->owner = CurTransactionResourceOwner;

	once.relid = own_relation(own_schema(fcinfo), shape.name);
	allowed = pg_class_aclcheck(once.relid, GetUserId(), ACL_INSERT);
	check_can_lock("a step");
	if (allowed != ACLCHECK_OK)
		aclcheck_error(allowed, OBJECT_TABLE, shape.name);

	/* Not afterwards: a trigger on our table is no part of the step's work. */
	alone = callsite_is_alone(fcinfo);

	outcome = call_run(call, attempt_step);
	if (outcome != OUTCOME_GRANTED)
		report_refusal(&call->contention, outcome,
					   (Refusal){"lock",
								 label_quoted(&call->contention.waiter.label),
								 call->timeout});
	if (alone)
		protect_refuse_at_commit(
			"a step",
			"Call coord_once after BEGIN, and do the step before COMMIT.");

	if (once.state == STEP_DONE_UNSEEN && IsolationUsesXactSnapshot())
		ereport(
			ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			errmsg(
				"could not serialize access: step %s was done after this transaction's snapshot",
				id_quoted(once.name.id)),
			errhint("Retry the transaction."));
	PG_RETURN_BOOL(once.state == STEP_CLAIMED_HERE);
}

/* True only if the caller can also see what the step did. */
PG_FUNCTION_INFO_V1(dbcoord_step_done);
Datum
dbcoord_step_done(PG_FUNCTION_ARGS)
{
	Relation table;
	StepState state;

	(void) arg_word(fcinfo, 0, "step");
	protect_before_read();
	table = own_table_open(own_relation(own_schema(fcinfo), shape.name),
						   AccessShareLock, &shape);
	state = look_up(table, PointerGetDatum(PG_GETARG_TEXT_PP(0)));
	table_close(table, AccessShareLock);
	PG_RETURN_BOOL(state == STEP_DONE);
}
