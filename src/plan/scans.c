/*
 * scans.c
 *	  The tables of which a query reads more, the more they hold.
 *
 * With no rows, a query skips most of its scans, and the planner picks any kind.
 * So every scan in the plan counts, unless its conditions name rows by a unique key.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_index.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "plan/scans.h"

/* The column, if one side is a column of the scan and the other has none. */
static int
column_fixed_by(const Plan *scan, Node *side, Node *other)
{
	const Var *var = (Var *) strip_implicit_coercions(side);

	if (IsA(var, Var) && var->varno == INDEX_VAR && IsA(scan, IndexOnlyScan))
		var = (Var *) list_nth_node(TargetEntry,
									((IndexOnlyScan *) scan)->indextlist,
									var->varattno - 1)
				  ->expr;
	return IsA(var, Var) && !contain_var_clause(other) ? var->varattno : 0;
}

/* The columns that the conditions set equal to a value, or to any of a list. */
static List *
fixed_columns(const Plan *scan, List *conditions)
{
	List *columns = NIL;
	ListCell *cell;

	foreach(cell, conditions)
	{
		const OpExpr *one = lfirst(cell);
		const ScalarArrayOpExpr *any = lfirst(cell);
		List *sides = NIL;

		if (IsA(one, OpExpr) && get_oprrest(one->opno) == F_EQSEL)
			sides = one->args;
		else if (IsA(any, ScalarArrayOpExpr) && any->useOr &&
				 get_oprrest(any->opno) == F_EQSEL)
			sides = any->args;
		for (int i = 0; list_length(sides) == 2 && i < 2; i++)
			columns =
				lappend_int(columns, column_fixed_by(scan, list_nth(sides, i),
													 list_nth(sides, 1 - i)));
	}
	return list_difference_int(columns, list_make1_int(0));
}

static bool
cover_a_key(Relation table, List *columns)
{
	bool covered = false;
	ListCell *cell;

	foreach(cell, columns != NIL ? RelationGetIndexList(table) : NIL)
	{
		HeapTuple row =
			SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(lfirst_oid(cell)));
		Form_pg_index index =
			row != NULL ? (Form_pg_index) GETSTRUCT(row) : NULL;
		bool all = index != NULL && index->indisunique &&
				   heap_attisnull(row, Anum_pg_index_indpred, NULL);

		for (int i = 0; all && i < index->indnkeyatts; i++)
			all = list_member_int(columns, index->indkey.values[i]);
		covered |= all;
	}
	return covered;
}

/* As for max().  A larger limit may be the first batch of a loop. */
static bool
wants_one_row(const Plan *plan)
{
	const Const *count =
		IsA(plan, Limit) ? (Const *) ((Limit *) plan)->limitCount : NULL;
	const Plan *scan = outerPlan(plan);

	return count != NULL && IsA(count, Const) && !count->constisnull &&
		   DatumGetInt64(count->constvalue) <= 1 && scan->qual == NIL &&
		   (IsA(scan, SeqScan) || IsA(scan, IndexScan) ||
			IsA(scan, IndexOnlyScan));
}

static bool
collect(PlanState *state, void *tables)
{
	const Plan *plan = state->plan;
	List *conditions = NIL;
	Relation table;

	if (IsA(plan, IndexScan))
		conditions = ((IndexScan *) plan)->indexqualorig;
	else if (IsA(plan, IndexOnlyScan))
		conditions = ((IndexOnlyScan *) plan)->indexqual;
	else if (IsA(plan, BitmapHeapScan))
		conditions = ((BitmapHeapScan *) plan)->bitmapqualorig;
	else if (!IsA(plan, SeqScan) && !IsA(plan, SampleScan) &&
			 !IsA(plan, TidRangeScan))
		return !wants_one_row(plan) &&
			   planstate_tree_walker(state, collect, tables);

	table = ((ScanState *) state)->ss_currentRelation;
	if (!cover_a_key(table, fixed_columns(plan, list_concat_copy(conditions,
																 plan->qual))))
		*(List **) tables =
			lappend_oid(*(List **) tables, RelationGetRelid(table));
	return planstate_tree_walker(state, collect, tables);
}

/* The OIDs of the tables that a started query does not read by a unique key. */
List *
scans_without_key(const QueryDesc *query)
{
	List *tables = NIL;

	(void) collect(query->planstate, &tables);
	return tables;
}
