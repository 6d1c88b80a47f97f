/*
 * verify.c
 *	  Checking a table's rows against constraints, as ALTER TABLE does.
 *
 * The errors are those of ALTER TABLE, and so are the role, the settings and the
 * snapshot.  But these take no lock that would keep anybody out.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "catalog/pg_constraint.h"
#include "commands/progress.h"
#include "commands/trigger.h"
#include "common/string.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/bufmgr.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "server/verify.h"

static void
refuse_row(Relation table, const Condition *condition)
{
	if (condition->name != NULL)
		ereport(
			ERROR, errcode(ERRCODE_CHECK_VIOLATION),
			errmsg(
				"check constraint \"%s\" of relation \"%s\" is violated by some row",
				condition->name, RelationGetRelationName(table)),
			errtableconstraint(table, condition->name));
	ereport(ERROR, errcode(ERRCODE_NOT_NULL_VIOLATION),
			errmsg("column \"%s\" of relation \"%s\" contains null values",
				   get_attname(RelationGetRelid(table), condition->column,
							   false),
				   RelationGetRelationName(table)),
			errtablecol(table, condition->column));
}

static void
verify_row(Relation table, List *conditions, List *tests, ExprContext *context)
{
	ListCell *condition;
	ListCell *test;

	CHECK_FOR_INTERRUPTS();
	forboth(condition, conditions, test, tests)
	{
		if (!ExecCheck(lfirst(test), context))
			refuse_row(table, lfirst(condition));
	}
	ResetExprContext(context);
}

static void
verify_all(Relation table, List *conditions, List *tests, ExprContext *context)
{
	TableScanDesc scan = begin_table_scan(table, GetActiveSnapshot());
	TupleTableSlot *row = context->ecxt_scantuple;
	BlockNumber block = InvalidBlockNumber;
	int64 blocks = 0;

	pgstat_progress_start_command(PROGRESS_COMMAND_CREATE_INDEX,
								  RelationGetRelid(table));
	pgstat_progress_update_param(PROGRESS_CREATEIDX_PHASE,
								 PROGRESS_CREATEIDX_PHASE_VALIDATE_TABLESCAN);
	pgstat_progress_update_param(PROGRESS_SCAN_BLOCKS_TOTAL,
								 RelationGetNumberOfBlocks(table));
	while (table_scan_getnextslot(scan, ForwardScanDirection, row))
	{
		if (ItemPointerGetBlockNumberNoCheck(&row->tts_tid) != block)
			pgstat_progress_update_param(PROGRESS_SCAN_BLOCKS_DONE, blocks++);
		block = ItemPointerGetBlockNumberNoCheck(&row->tts_tid);
		verify_row(table, conditions, tests, context);
	}
	pgstat_progress_end_command();
	table_endscan(scan);
}

/* Check the rows that are in the index "suspects" or, with none, all of them. */
void
verify_rows(Oid relid, Oid suspects, List *conditions)
{
	Relation table = table_open(relid, AccessShareLock);
	EState *estate = CreateExecutorState();
	ExprContext *context = GetPerTupleExprContext(estate);
	List *tests = NIL;
	ListCell *cell;

	PushActiveSnapshot(GetLatestSnapshot());
	context->ecxt_scantuple = table_slot_create(table, NULL);
	foreach(cell, conditions)
		tests =
			lappend(tests, ExecPrepareExpr(((Condition *) lfirst(cell))->test,
										   estate));

	if (!OidIsValid(suspects))
		verify_all(table, conditions, tests, context);
	else
	{
		Relation index = index_open(suspects, AccessShareLock);
		IndexScanDesc scan =
			begin_index_scan(table, index, GetActiveSnapshot());

		index_rescan(scan, NULL, 0, NULL, 0);
		while (index_getnext_slot(scan, ForwardScanDirection,
								  context->ecxt_scantuple))
			verify_row(table, conditions, tests, context);
		index_endscan(scan);
		index_close(index, NoLock);
	}

	ExecDropSingleTupleTableSlot(context->ecxt_scantuple);
	PopActiveSnapshot();
	FreeExecutorState(estate);
	table_close(table, NoLock);
}

/* As if each row were being inserted. */
static void
look_up_each_key(Relation table, Trigger *trigger, bool one_row)
{
	TupleTableSlot *row = table_slot_create(table, NULL);
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	TableScanDesc scan = begin_table_scan(table, snapshot);
	MemoryContext scratch =
		AllocSetContextCreate(CurrentMemoryContext, "dbcoord foreign key",
							  ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);

	while (table_scan_getnextslot(scan, ForwardScanDirection, row))
	{
		LOCAL_FCINFO(fcinfo, 0);
		TriggerData data = {T_TriggerData,
							TRIGGER_EVENT_INSERT | TRIGGER_EVENT_ROW,
							table,
							ExecFetchSlotHeapTuple(row, false, NULL),
							.tg_trigger = trigger,
							.tg_trigslot = row};

		CHECK_FOR_INTERRUPTS();
		InitFunctionCallInfoData(*fcinfo, NULL, 0, InvalidOid, (Node *) &data,
								 NULL);
		RI_FKey_check_ins(fcinfo);
		MemoryContextReset(scratch);
		if (one_row)
			break;
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	table_endscan(scan);
	UnregisterSnapshot(snapshot);
	ExecDropSingleTupleTableSlot(row);
}

/* Pass one_row if all rows are known to have the same key. */
void
verify_foreign_key(HeapTuple constraint, bool one_row)
{
	Form_pg_constraint key = (Form_pg_constraint) GETSTRUCT(constraint);
	Relation table = table_open(key->conrelid, AccessShareLock);
	Relation referenced = table_open(key->confrelid, AccessShareLock);
	Trigger trigger = {.tgname = NameStr(key->conname),
					   .tgenabled = TRIGGER_FIRES_ON_ORIGIN,
					   .tgisinternal = true,
					   .tgconstrrelid = key->confrelid,
					   .tgconstrindid = key->conindid,
					   .tgconstraint = key->oid};

	/* The one query for all rows needs rights that the single lookups do not. */
	if (one_row || constraint_is_temporal(key) ||
		!RI_Initial_Check(&trigger, table, referenced))
		look_up_each_key(table, &trigger, one_row);
	table_close(referenced, NoLock);
	table_close(table, NoLock);
}

/*
 * The same for a key that has been rolled back.  The server's check needs only
 * its row, so that comes back under another name, and the caller rolls back again.
 */
void
verify_foreign_key_unadded(HeapTuple constraint, const char *name)
{
	Relation pg_constraint = table_open(ConstraintRelationId, RowExclusiveLock);
	HeapTuple row = heap_copytuple(constraint);

	namestrcpy(&((Form_pg_constraint) GETSTRUCT(row))->conname, name);
	CatalogTupleInsert(pg_constraint, row);
	table_close(pg_constraint, RowExclusiveLock);
	CommandCounterIncrement();
	verify_foreign_key(row, false);
}

void
constraint_set_not_valid(Oid constraint)
{
	Relation pg_constraint = table_open(ConstraintRelationId, RowExclusiveLock);
	HeapTuple row =
		SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(constraint));

	((Form_pg_constraint) GETSTRUCT(row))->convalidated = false;
	CatalogTupleUpdate(pg_constraint, &row->t_self, row);
	table_close(pg_constraint, RowExclusiveLock);
	CommandCounterIncrement();
}

/* As it follows the name in ADD CONSTRAINT, once it is valid.  Only to be shown. */
char *
constraint_clause(Oid constraint)
{
	LOCAL_FCINFO(fcinfo, 1);
	Datum result;
	char *clause;

	InitFunctionCallInfoData(*fcinfo, NULL, 1, InvalidOid, NULL, NULL);
	fcinfo->args[0] = (NullableDatum){ObjectIdGetDatum(constraint), false};
	result = pg_get_constraintdef(fcinfo);

	/* pg_get_constraintdef goes by the transaction's snapshot. */
	if (fcinfo->isnull)
		return NULL;
	clause = TextDatumGetCString(result);
	if (pg_str_endswith(clause, " NOT VALID"))
		clause[strlen(clause) - strlen(" NOT VALID")] = '\0';
	return clause;
}
