/*
 * trial.c
 *	  Running the user's statement with its scans and builds left out.
 *
 * The statement itself runs, through every hook and event trigger, so names and
 * errors are the server's own.  But its indexes stay unbuilt, and its constraints
 * are valid on trust.  The caller must then do each step of the plan, or roll back.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/heap.h"
#include "catalog/pg_constraint.h"
#include "commands/tablecmds.h"
#include "nodes/makefuncs.h"
#include "storage/lmgr.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "ddl/trial.h"
#include "plan/proof.h"
#include "server/build.h"
#include "server/relation.h"

#define VOUCHER "dbcoord_not_null"

static Trial *current;

/*
 * CREATE INDEX keeps writers out only for its build, and so has no need to here.
 * The weaker lock still keeps out VACUUM and other DDL.
 */
static void
admit_writers(List *tables)
{
	ListCell *cell;

	foreach(cell, tables)
		relation_weaken_lock(lfirst_oid(cell), ShareLock,
							 ShareUpdateExclusiveLock);
}

static void
note_relation(Trial *trial, Relation relation)
{
	char kind = relation->rd_rel->relkind;
	Oid relid = RelationGetRelid(relation);
	Form_pg_index index = relation->rd_index;
	bool is_ours =
		index != NULL && list_member_oid(trial->plan.tables, index->indrelid);

	if (OidIsValid(relation->rd_rel->relrewrite) ||
		(is_ours && index->indisexclusion))
		trial->is_slow = true;
	if (trial->is_slow && trial->plan.is_big)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("the statement cannot be done online"));
	if (!is_ours)
		return;

	if (kind == RELKIND_INDEX)
		trial->made.indexes = lappend_oid(trial->made.indexes, relid);
	else
		trial->parents = lappend_oid(trial->parents, relid);
	if (!trial->plan.is_big)
		return;
	if (kind == RELKIND_INDEX)
		index_leave_unbuilt(relation);

	/* The server locks all partitions first, and each again in its turn. */
	if (trial->plan.only_indexes)
		admit_writers(index->indrelid == trial->plan.table
						  ? trial->plan.tables
						  : list_make1_oid(index->indrelid));
}

/* From the object access hook, which runs before an index is built. */
void
trial_note_created(Oid class, Oid object)
{
	MemoryContext context;

	if (likely(current == NULL))
		return;

	context = MemoryContextSwitchTo(current->context);
	if (class == ConstraintRelationId)
		current->made.constraints =
			lappend_oid(current->made.constraints, object);
	else if (class == RelationRelationId)
	{
		Relation relation = relation_being_created(object);

		note_relation(current, relation);
		RelationClose(relation);
	}
	MemoryContextSwitchTo(context);
}

/* The server does not scan for NULLs where a valid check rules them out. */
static void
vouch(Oid relid, List *tests)
{
	Relation table = table_open(relid, AccessExclusiveLock);
	Constraint *check = makeNode(Constraint);

	check->contype = CONSTR_CHECK;
	check->conname = VOUCHER;
	check->cooked_expr = nodeToString(make_ands_explicit(tests));
	check->is_no_inherit = true;
	check->initially_valid = true;
	check->location = -1;
	enforce_constraint(check);
	(void) AddRelationNewConstraints(table, NIL, list_make1(check), false, true,
									 true, NULL);
	table_close(table, NoLock);
	CommandCounterIncrement();
}

static void
take_back_voucher(Oid table)
{
	Oid voucher = get_relation_constraint_oid(table, VOUCHER, true);

	if (OidIsValid(voucher))
		performDeletion(&(ObjectAddress){ConstraintRelationId, voucher},
						DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
	CommandCounterIncrement();
}

/* The names of those columns that the statement would scan for NULLs. */
static List *
note_nullable(const DdlPlan *plan, Oid table)
{
	List *names = NIL;
	List *tests = NIL;
	ListCell *cell;

	if (plan->not_null != NIL && plan->is_big)
		LockRelationOid(table, AccessExclusiveLock);
	foreach(cell,
			get_rel_relkind(table) == RELKIND_RELATION ? plan->not_null : NIL)
	{
		HeapTuple row = SearchSysCacheCopyAttName(table, lfirst(cell));
		Form_pg_attribute column =
			row != NULL ? (Form_pg_attribute) GETSTRUCT(row) : NULL;

		if (column == NULL || column->attnotnull || column->attnum < 0)
			continue;
		names = lappend(names, lfirst(cell));
		tests = lappend(tests, not_null_expression(column));
	}
	if (tests != NIL && plan->is_big)
		vouch(table, tests);
	return names;
}

/*
 * If the plan's table is not big, nothing is left out, and this only notes what the
 * statement makes.  False if its tables were not those of the plan.
 */
bool
trial_run(Trial *trial)
{
	const DdlPlan *plan = &trial->plan;
	UtilityCall copy = statement_copy(trial->call);
	MemoryContext context = MemoryContextSwitchTo(trial->context);
	ListCell *cell;

	trial->made = (Made){0};
	trial->parents = NIL;
	trial->is_slow = false;
	foreach(cell, plan->tables)
		trial->made.nullable = lappend(trial->made.nullable,
									   note_nullable(plan, lfirst_oid(cell)));
	MemoryContextSwitchTo(context);
	if (plan->is_big)
		plan_skip_validation(copy.statement->utilityStmt);

	current = trial;
	PG_TRY();
	{
		utility_run(&copy);
	}
	PG_FINALLY();
	{
		current = NULL;
	}
	PG_END_TRY();
	CommandCounterIncrement();

	if (plan->is_big && plan->only_indexes)
		admit_writers(plan->tables);
	foreach(cell, plan->is_big && plan->not_null != NIL ? plan->tables : NIL)
		take_back_voucher(lfirst_oid(cell));
	return equal(plan->tables,
				 plan_tables(trial->call->statement->utilityStmt));
}
