/*
 * write.c
 *	  Writing the extension's own tables, as SQL would.
 *
 * Other tools attach things to our tables, and rely on every write obeying
 * them: pg_repack learns of changes from a trigger.  So rows go through the
 * executor, by the route of logical replication, with triggers, constraints,
 * defaults and indexes of every kind.  What only the rewriter or the planner
 * could apply is refused.
 *
 * Triggers run as the caller, whose privileges on the table are not checked.
 * So a write is refused if the table has a trigger that is not a superuser's.
 * A write keeps the table locked until the transaction ends, and is visible to
 * the next scan.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/sysattr.h"
#include "access/xact.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_type.h"
#include "commands/event_trigger.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "rewrite/rewriteHandler.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/rls.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "server/latest.h"
#include "server/rowlock.h"
#include "server/write.h"

/* One write, which to triggers is one statement. */
typedef struct Write
{
	Relation table;
	EState *estate;
	ResultRelInfo *target;
	MemoryContext caller;
} Write;

static void
refuse(Relation table, const char *cause)
{
	ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("dbcoord cannot write to table \"%s\", because %s",
				   RelationGetRelationName(table), cause));
}

/*
 * A foreign key counts, as it can cascade to a table that has triggers.  Until the
 * update to 1.2 any role may be able to make a trigger, and so its WHEN clause.
 */
static bool
is_superusers(const Trigger *trigger)
{
	HeapTuple row;
	Oid owner;

	if (OidIsValid(trigger->tgconstrrelid) &&
		!superuser_arg(relation_owner(trigger->tgconstrrelid)))
		return false;
	if (trigger->tgqual != NULL &&
		!OidIsValid(get_event_trigger_oid("coord_protect", true)))
		return false;

	row = SearchSysCache1(PROCOID, ObjectIdGetDatum(trigger->tgfoid));
	if (!HeapTupleIsValid(row))
		return false;
	owner = ((Form_pg_proc) GETSTRUCT(row))->proowner;
	ReleaseSysCache(row);
	return superuser_arg(owner);
}

static void
check_writable(Relation table)
{
	const TriggerDesc *triggers = table->trigdesc;

	/* Triggers need one, and so do values that are stored out of line. */
	Assert(ActiveSnapshotSet());

	if (table->rd_rules != NULL)
		refuse(table, "it has a rule");
	/* Our unlogged table has row security of our own, to hide it from SQL. */
	if (table->rd_rel->relrowsecurity && RelationIsPermanent(table) &&
		check_enable_rls(RelationGetRelid(table), InvalidOid, true) ==
			RLS_ENABLED)
		refuse(table, "it has row-level security");
	if (triggers != NULL &&
		(triggers->trig_insert_new_table || triggers->trig_update_old_table ||
		 triggers->trig_update_new_table || triggers->trig_delete_old_table))
		refuse(table, "it has a trigger with a transition table");
	if (table->rd_rel->relhassubclass &&
		find_inheritance_children(RelationGetRelid(table), NoLock) != NIL)
		refuse(table, "it has inheritance children");
	for (int i = 0; triggers != NULL && i < triggers->numtriggers; i++)
	{
		if (!is_superusers(&triggers->triggers[i]))
			refuse(table, psprintf("trigger \"%s\" may run another role's code",
								   triggers->triggers[i].tgname));
	}
}

static Write
begin_write(Relation table, Bitmapset *updated)
{
	Write write = {table};
	RangeTblEntry *entry;

	/* The lock comes first, since it keeps new triggers away. */
	LockRelationOid(RelationGetRelid(table), RowExclusiveLock);
	check_writable(table);

	write.estate = CreateExecutorState();
	write.caller = MemoryContextSwitchTo(write.estate->es_query_cxt);
	entry = makeNode(RangeTblEntry);
	entry->rtekind = RTE_RELATION;
	entry->relid = RelationGetRelid(table);
	entry->relkind = RELKIND_RELATION;
	entry->rellockmode = RowExclusiveLock;
	init_result_table(write.estate, entry, updated);

	write.target = makeNode(ResultRelInfo);
	InitResultRelInfo(write.target, table, 1, NULL, 0);
	write.estate->es_opened_result_relations = list_make1(write.target);
	write.estate->es_output_cid = GetCurrentCommandId(true);
	write.estate->es_snapshot = SnapshotAny;
	AfterTriggerBeginQuery();
	return write;
}

static void
end_write(Write *write)
{
	AfterTriggerEndQuery(write->estate);
	ExecResetTupleTable(write->estate->es_tupleTable, false);
	ExecCloseResultRelations(write->estate);
	MemoryContextSwitchTo(write->caller);
	FreeExecutorState(write->estate);
	CommandCounterIncrement();
}

static TupleTableSlot *
new_slot(const Write *write)
{
	return table_slot_create(write->table, &write->estate->es_tupleTable);
}

static TupleTableSlot *
fetch_row(const Write *write, ItemPointer tid)
{
	TupleTableSlot *slot = new_slot(write);

	if (!table_tuple_fetch_row_version(write->table, tid, SnapshotAny, slot))
		elog(ERROR, "a locked row of \"%s\" is gone",
			 RelationGetRelationName(write->table));
	return slot;
}

/* To go on would be to report a change that was not made. */
void
row_refuse_skipped(Relation table)
{
	refuse(table, "a trigger skipped the row");
}

/* The value that INSERT gives a column which it does not name. */
static Datum
default_value(const Write *write, int column, bool *isnull)
{
	Form_pg_attribute attribute =
		TupleDescAttr(RelationGetDescr(write->table), column);
	Expr *expression;

	*isnull = true;
	if (attribute->attisdropped || attribute->attgenerated)
		return 0;

	expression = (Expr *) build_column_default(write->table, column + 1);
	if (expression != NULL)
		return ExecEvalExpr(ExecPrepareExpr(expression, write->estate),
							GetPerTupleExprContext(write->estate), isnull);
	if (get_typtype(attribute->atttypid) == TYPTYPE_DOMAIN)
		domain_check(0, true, attribute->atttypid, NULL, NULL);
	return 0;
}

/* Here and below, "nulls" may be NULL if there are none. */
void
row_insert(Relation table, const TableShape *shape, const Datum *values,
		   const bool *nulls)
{
	Write write = begin_write(table, NULL);
	TupleTableSlot *row = new_slot(&write);

	ExecBSInsertTriggers(write.estate, write.target);
	for (int i = 0; i < RelationGetNumberOfAttributes(table); i++)
	{
		row->tts_isnull[i] = nulls != NULL && i < shape->ncolumns && nulls[i];
		row->tts_values[i] =
			i < shape->ncolumns ? values[i]
								: default_value(&write, i, &row->tts_isnull[i]);
	}
	ExecStoreVirtualTuple(row);

	ExecOpenIndices(write.target, false);
	ExecSimpleRelationInsert(write.target, write.estate, row);
	if (!ItemPointerIsValid(&row->tts_tid))
		row_refuse_skipped(table);
	ExecASInsertTriggers(write.estate, write.target, NULL);
	end_write(&write);
}

static Bitmapset *
attribute_set(uint32 columns)
{
	Bitmapset *set = NULL;

	for (int i = 0; columns >> i != 0; i++)
	{
		if (columns & COLUMN_BIT(i))
			set =
				bms_add_member(set, i + 1 - FirstLowInvalidHeapAttributeNumber);
	}
	return set;
}

/* Set some columns of a row that the caller has locked. */
void
row_update(Relation table, ItemPointer tid, uint32 columns, const Datum *values,
		   const bool *nulls)
{
	Write write = begin_write(table, attribute_set(columns));
	TupleTableSlot *old = fetch_row(&write, tid);
	TupleTableSlot *row = new_slot(&write);
	EPQState recheck;

	ExecBSUpdateTriggers(write.estate, write.target);
	slot_getallattrs(old);
	for (int i = 0; i < RelationGetNumberOfAttributes(table); i++)
	{
		bool set = i < 31 && (columns & COLUMN_BIT(i)) != 0;

		row->tts_isnull[i] =
			set ? nulls != NULL && nulls[i] : old->tts_isnull[i];
		row->tts_values[i] = set ? values[i] : old->tts_values[i];
	}
	ExecStoreVirtualTuple(row);

	ExecOpenIndices(write.target, false);
	init_recheck(&recheck, write.estate);
	ExecSimpleRelationUpdate(write.target, write.estate, &recheck, old, row);
	EvalPlanQualEnd(&recheck);
	if (!ItemPointerIsValid(&row->tts_tid))
		row_refuse_skipped(table);
	ExecASUpdateTriggers(write.estate, write.target, NULL);
	end_write(&write);
}

/* False if a trigger skipped it. */
static bool
delete_locked(Relation table, ItemPointer tid)
{
	Write write = begin_write(table, NULL);
	EPQState recheck;

	ExecBSDeleteTriggers(write.estate, write.target);
	init_recheck(&recheck, write.estate);
	ExecSimpleRelationDelete(write.target, write.estate, &recheck,
							 fetch_row(&write, tid));
	EvalPlanQualEnd(&recheck);
	ExecASDeleteTriggers(write.estate, write.target, NULL);
	end_write(&write);

	return table->trigdesc == NULL ||
		   !table->trigdesc->trig_delete_before_row ||
		   !latest_has_version(table, tid);
}

/* Delete a row that the caller has locked. */
void
row_delete(Relation table, ItemPointer tid)
{
	if (!delete_locked(table, tid))
		row_refuse_skipped(table);
}

/*
 * Delete a row unless that needs a wait.  TM_BeingModified says that it does,
 * and TM_Invisible that a trigger skipped the row.
 *
 * The executor would wait, so the row must be locked first.  For that instant
 * others see it as locked and not as deleted, and may wait for us needlessly.
 * Where no trigger could tell the difference, we therefore only delete.
 */
TM_Result
row_delete_if_unused(Relation table, ItemPointer tid)
{
	const TriggerDesc *triggers = table->trigdesc;
	TM_FailureData failure;
	TM_Result result;

	if (triggers != NULL &&
		(triggers->trig_delete_before_row || triggers->trig_delete_after_row ||
		 triggers->trig_delete_before_statement ||
		 triggers->trig_delete_after_statement))
	{
		result = row_lock(table, tid, false);
		if (result == TM_Ok && !delete_locked(table, tid))
			return TM_Invisible;
		return result == TM_WouldBlock ? TM_BeingModified : result;
	}

	check_writable(table);
	CheckCmdReplicaIdentity(table, CMD_DELETE);
	result = delete_without_waiting(table, tid, &failure);
	if (result == TM_Ok)
	{
		LockRelationOid(RelationGetRelid(table), RowExclusiveLock);
		CommandCounterIncrement();
	}
	return result;
}
