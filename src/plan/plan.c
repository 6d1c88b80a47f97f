/*
 * plan.c
 *	  The slow parts of a statement, and the way to do each online.
 *
 * The parse tree says only whether a statement is worth a look.  Its steps come
 * from a run with its scans and builds left out: they are the indexes and
 * constraints that the server has really made, under the server's own names.
 *
 * When in doubt, a step is on the spot.  A stall is bounded by the limit, and a
 * wrong index or constraint is bounded by nothing.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/catalog.h"
#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/partition.h"
#include "catalog/pg_am.h"
#include "catalog/pg_amop.h"
#include "catalog/pg_amproc.h"
#include "catalog/pg_cast.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_enum.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_ts_config_map.h"
#include "catalog/pg_ts_dict.h"
#include "commands/extension.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "utils/builtins.h"
#include "utils/catcache.h"
#include "utils/fmgrprotos.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "plan/plan.h"
#include "plan/proof.h"
#include "plan/traits.h"
#include "server/before.h"
#include "server/build.h"
#include "server/owntable.h"
#include "server/relation.h"
#include "server/verify.h"
#include "state/config.h"
#include "state/runlog.h"

#define WRITING_MODES (LOCKBIT_ON(RowShareLock) | LOCKBIT_ON(RowExclusiveLock))

/* The constraints that a command adds, to the table or with a column. */
static List *
constraints_in(const AlterTableCmd *command)
{
	if (command->subtype == AT_AddConstraint)
		return list_make1(command->def);
	if (command->subtype == AT_AddColumn)
		return castNode(ColumnDef, command->def)->constraints;
	return NIL;
}

static bool
needs_validation(const Constraint *constraint)
{
	return (constraint->contype == CONSTR_CHECK ||
			constraint->contype == CONSTR_FOREIGN) &&
		   !constraint->skip_validation;
}

/* The columns that a table's constraint makes NOT NULL. */
static List *
required_columns(const Constraint *constraint, Oid table)
{
	List *names = NIL;
	ListCell *cell;
	Oid index;

	if (constraint->contype != CONSTR_PRIMARY &&
		(constraint->contype != CONSTR_NOTNULL || constraint->skip_validation))
		return NIL;
	foreach(cell, constraint->keys)
		names = lappend(names, strVal(lfirst(cell)));
	if (constraint->indexname == NULL)
		return names;

	index = get_relname_relid(constraint->indexname, get_rel_namespace(table));
	for (int column = 0;
		 IndexGetRelation(index, true) == table &&
		 (column = bms_next_member(index_columns(index), column)) > 0;)
		names = lappend(names, get_attname(table, (AttrNumber) column, false));
	return names;
}

/* Has it a slow part, and no command that could depend on that being done? */
static bool
look_at_commands(DdlPlan *plan, List *commands)
{
	bool slow = false;
	ListCell *cell;
	ListCell *inner;

	foreach(cell, commands)
	{
		const AlterTableCmd *command = lfirst(cell);

		switch (command->subtype)
		{
			case AT_SetNotNull:
				plan->not_null = lappend(plan->not_null, command->name);
				break;
			case AT_AddColumn:
			case AT_AddConstraint:
			case AT_ColumnDefault:
			case AT_DropColumn:
			case AT_DropConstraint:
			case AT_DropNotNull:
				break;
			default:
				return false;
		}
		foreach(inner, constraints_in(command))
		{
			const Constraint *constraint = lfirst(inner);

			plan->not_null =
				list_concat(plan->not_null,
							required_columns(constraint, plan->table));
			slow |= needs_validation(constraint) ||
					(constraint->keys != NIL &&
					 (constraint->contype == CONSTR_PRIMARY ||
					  constraint->contype == CONSTR_UNIQUE));
		}
	}
	return slow || plan->not_null != NIL;
}

/* Have its checks and foreign keys marked valid on trust. */
void
plan_skip_validation(Node *node)
{
	ListCell *cell;
	ListCell *inner;

	foreach(cell,
			IsA(node, AlterTableStmt) ? ((AlterTableStmt *) node)->cmds : NIL)
	{
		foreach(inner, constraints_in(lfirst(cell)))
		{
			if (needs_validation(lfirst(inner)))
				lfirst_node(Constraint, inner)->skip_validation = true;
		}
	}
}

static bool
can_go_online(Oid table)
{
	char kind = get_rel_relkind(table);

	return (kind == RELKIND_RELATION || kind == RELKIND_MATVIEW ||
			kind == RELKIND_PARTITIONED_TABLE) &&
		   ddl_goes_online() && !creating_extension && !XactReadOnly &&
		   table >= FirstNormalObjectId && relation_is_old(table) &&
		   owns_table(table, GetUserId());
}

static bool
is_big(List *tables)
{
	int64 size = 0;

	if (config_check != CHECK_NONE)
		return !runlog_is_new(linitial_oid(tables)) ||
			   runlog_is_filled(linitial_oid(tables));
	for (int i = 0;
		 size < config_online_ddl_min_size && i < list_length(tables); i++)
		size += relation_size(list_nth_oid(tables, i));
	return size >= config_online_ddl_min_size;
}

/* From 16 on, logical replication finds its rows by any index, even an unready one. */
static bool
is_keyless_subscriber(Oid relid)
{
	List *fed =
		get_rel_relispartition(relid) ? get_partition_ancestors(relid) : NIL;
	bool subscribed = false;
	ListCell *cell;

	foreach(cell, lappend_oid(fed, relid))
	{
		CatCList *feeds =
			SearchSysCacheList1(SUBSCRIPTIONRELMAP,
								ObjectIdGetDatum(lfirst_oid(cell)));

		subscribed |= feeds->n_members > 0;
		ReleaseSysCacheList(feeds);
	}
	if (subscribed)
	{
		Relation table = table_open(relid, AccessShareLock);

		subscribed =
			!OidIsValid(RelationGetReplicaIndex(table)) &&
			RelationGetIndexAttrBitmap(table, INDEX_ATTR_BITMAP_PRIMARY_KEY) ==
				NULL;
		table_close(table, AccessShareLock);
	}
	return subscribed;
}

static void
look_at_transaction(DdlPlan *plan, int excused)
{
	ListCell *cell;

	foreach(cell, plan->tables)
	{
		Oid table = lfirst_oid(cell);

		if ((relation_locks(table) & WRITING_MODES) ||
			relation_row_is_changed(table))
			plan->not_ahead = "its transaction has already changed the table";
		if (APPLY_CHOOSES_INDEX && is_keyless_subscriber(table))
			plan->not_unready =
				"logical replication writes to the table, which has no primary key";
	}
	if (list_length(relations_locked(WRITE_BLOCKING_MODES)) > excused)
		plan->not_ahead = "its transaction already blocks a table";
}

/* The table of a CREATE INDEX or an ALTER TABLE, and those that it passes on to. */
List *
plan_tables(const Node *node)
{
	const RangeVar *name = IsA(node, IndexStmt)
							   ? ((const IndexStmt *) node)->relation
							   : ((const AlterTableStmt *) node)->relation;
	Oid table = relation_find(name);

	/* An index is inherited by partitions alone. */
	if (name->inh && (!IsA(node, IndexStmt) ||
					  get_rel_relkind(table) == RELKIND_PARTITIONED_TABLE))
		return relation_family(table);
	return list_make1_oid(table);
}

/*
 * Before a statement: might it go online, if its table were big?  "excused" is
 * how many of the relations that are blocked would then not be.
 */
bool
plan_begin(DdlPlan *plan, const Node *node, int excused)
{
	*plan = (DdlPlan){.only_indexes = IsA(node, IndexStmt)};
	if (!(plan->only_indexes || IsA(node, AlterTableStmt)) ||
		!ddl_goes_online() || (plan->tables = plan_tables(node)) == NIL)
		return false;

	plan->table = linitial_oid(plan->tables);
	if (!can_go_online(plan->table) ||
		(!plan->only_indexes &&
		 !look_at_commands(plan, ((const AlterTableStmt *) node)->cmds)))
		return false;

	plan->is_big = is_big(plan->tables);
	look_at_transaction(plan, plan->is_big ? 0 : excused);
	return true;
}

/* Of an index's or a constraint's functions, others would see another version. */
static bool
uses_what_has_changed(List *catalogs)
{
	static const Oid indirect[] = {AccessMethodOperatorRelationId,
								   AccessMethodProcedureRelationId,
								   CastRelationId,
								   CollationRelationId,
								   EnumRelationId,
								   NamespaceRelationId,
								   OperatorRelationId,
								   ProcedureRelationId,
								   TSConfigMapRelationId,
								   TSDictionaryRelationId};
	ListCell *cell;

	if (catalogs == NIL)
		return false;

	/* A function may read any table.  Earlier work ahead has written only jobs. */
	if (list_member_oid(catalogs, ProcedureRelationId) &&
		list_delete_oid(relations_locked(LOCKBIT_ON(RowExclusiveLock)),
						own_relation_if_installed("coord_ddl_job_store")) !=
			NIL)
		return true;

	for (int i = 0; i < (int) lengthof(indirect); i++)
		catalogs = list_append_unique_oid(catalogs, indirect[i]);
	foreach(cell, catalogs)
	{
		if (catalog_is_changed(lfirst_oid(cell)))
			return true;
	}
	return false;
}

static bool
is_virtual(Oid table, AttrNumber column)
{
	return get_attgenerated(table, column) == 'v';
}

/* While a step is done ahead, the table's writers must be able to keep it up. */
static const char *
why_not_ahead(const DdlPlan *plan, const Step *step, Bitmapset *columns,
			  List *uses)
{
	if (plan->not_ahead != NULL)
		return plan->not_ahead;
	if (relation_locks(step->table) & LOCKBIT_ON(RowExclusiveLock))
		return "an event trigger has written to the table";

	for (int column = -1; (column = bms_next_member(columns, column)) >= 0;)
	{
		if (column == 0 || is_virtual(step->table, (AttrNumber) column))
			return "it uses a whole row, a system column or a virtual one";
		if (column_is_new(step->table, (AttrNumber) column))
			return "the same statement adds its column";
	}
	if (uses_what_has_changed(uses))
		return "its transaction has changed something that it may use";
	return NULL;
}

static Step *
add_step(DdlPlan *plan, StepKind kind, Oid table, Oid object)
{
	Step *step = palloc(sizeof(Step));

	*step = (Step){kind, table, object};
	plan->steps = lappend(plan->steps, step);
	return step;
}

static void
plan_index(DdlPlan *plan, Oid index)
{
	Form_pg_index form = (Form_pg_index) GETSTRUCT(
		SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(index)));
	Step *step = add_step(plan, STEP_INDEX, form->indrelid, index);

	step->name = get_rel_name(index);
	step->definition = index_definition(index);
	step->tablespace = get_rel_tablespace(index);
	step->signature = psprintf("%u %s", step->tablespace, step->definition);

	if (plan->not_unready != NULL)
		step->why = plan->not_unready;
	else if (!form->indimmediate || form->indisexclusion)
		step->why = "it is deferrable, or an exclusion constraint";
	else
	{
		step->why =
			why_not_ahead(plan, step, index_columns(index),
						  object_uses(RelationRelationId, index, step->table));

		/* The index would begin empty, and BRIN would leave out later rows. */
		if (IsolationUsesXactSnapshot() &&
			relation_form(index).relam != BTREE_AM_OID)
			step->why =
				"it is no B-tree, and the transaction is not READ COMMITTED";
		step->way = step->why == NULL ? WAY_AHEAD : WAY_ON_THE_SPOT;
		if ((step->why != NULL || config_ddl_background) &&
			!form->indisunique && !index_can_fail(index))
			step->way = WAY_BEHIND;
	}
}

static char *
constraint_definition(const Step *step, Oid constraint)
{
	return psprintf("ALTER TABLE %s ADD CONSTRAINT %s %s",
					relation_qualified_name(step->table),
					quote_identifier(get_constraint_name(constraint)),
					constraint_clause(constraint));
}

static List *
add_condition(List *conditions, Expr *test, char *name, AttrNumber column)
{
	Condition *condition = palloc(sizeof(Condition));

	*condition = (Condition){test, name, column};
	return lappend(conditions, condition);
}

/* "checks" are rows of pg_constraint.  The server looks at NOT NULL first. */
static void
plan_rows(DdlPlan *plan, Oid table, List *nullable, List *checks)
{
	List *conditions = NIL;
	List *added = NIL;
	List *tests = NIL;
	List *uses = NIL;
	const Condition *first;
	Step *step;
	ListCell *cell;

	foreach(cell, nullable)
	{
		HeapTuple row = SearchSysCacheCopyAttName(table, lfirst(cell));
		Form_pg_attribute column =
			row != NULL ? (Form_pg_attribute) GETSTRUCT(row) : NULL;

		if (column != NULL && column->attnotnull)
			conditions = add_condition(conditions, not_null_expression(column),
									   NULL, column->attnum);
	}
	foreach(cell, checks)
	{
		Form_pg_constraint check =
			(Form_pg_constraint) GETSTRUCT((HeapTuple) lfirst(cell));

		conditions = add_condition(conditions, check_expression(lfirst(cell)),
								   NameStr(check->conname), 0);
		added = lappend_oid(added, check->oid);
		uses = list_concat_unique_oid(uses, object_uses(ConstraintRelationId,
														check->oid, table));
	}
	if (conditions == NIL)
		return;

	step = add_step(plan, STEP_ROWS, table, InvalidOid);
	step->conditions = conditions_unproved(table, conditions, added);
	step->way = WAY_PROVED;
	if (step->conditions == NIL)
		return;

	first = linitial(step->conditions);
	step->name = first->name != NULL ? first->name
									 : get_attname(table, first->column, false);
	step->definition =
		first->name != NULL
			? constraint_definition(
				  step, get_relation_constraint_oid(table, first->name, false))
			: psprintf("ALTER TABLE %s ALTER %s SET NOT NULL",
					   relation_qualified_name(table),
					   quote_identifier(step->name));
	foreach(cell, step->conditions)
		tests = lappend(tests, ((Condition *) lfirst(cell))->test);
	step->signature = nodeToString(make_ands_explicit(tests));
	step->why =
		why_not_ahead(plan, step, expression_columns((Node *) tests), uses);
	step->way = step->why == NULL ? WAY_AHEAD : WAY_ON_THE_SPOT;
}

static void
plan_foreign_key(DdlPlan *plan, HeapTuple row)
{
	Form_pg_constraint key = (Form_pg_constraint) GETSTRUCT(row);
	Step *step = add_step(plan, STEP_FOREIGN_KEY, key->conrelid, key->oid);

	step->name = NameStr(key->conname);
	step->definition = constraint_definition(step, key->oid);
	step->signature = foreign_key_signature(row);
	step->foreign_key = row;

	if (foreign_key_is_proved(row))
		step->way = WAY_PROVED;
	else if (OidIsValid(key->conparentid) ||
			 get_rel_relkind(key->confrelid) != RELKIND_RELATION)
		step->why = "one of its tables is partitioned";
	else if (!foreign_key_is_fixed(row))
		step->why = "it is temporal, or its comparison depends on settings";
	else if (relation_is_old(key->confrelid) &&
			 (!relation_is_old(key->conindid) ||
			  (relation_locks(key->confrelid) & LOCKBIT_ON(RowExclusiveLock))))
		step->why = "its transaction has changed the table that it refers to";
	else if ((step->why = why_not_ahead(plan, step, foreign_key_columns(row),
										NIL)) == NULL)
		step->way = WAY_AHEAD;
}

/* A key to a partitioned table has a row for each partition, which says nothing. */
static bool
is_part_of_own_key(const FormData_pg_constraint *key)
{
	HeapTuple parent =
		SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(key->conparentid));

	return parent != NULL &&
		   ((Form_pg_constraint) GETSTRUCT(parent))->conrelid == key->conrelid;
}

/* The rows of the valid constraints of this type, on tables that have rows. */
static List *
constraints_made(const Made *made, char type)
{
	List *rows = NIL;
	ListCell *cell;

	foreach(cell, made->constraints)
	{
		HeapTuple row =
			SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(lfirst_oid(cell)));
		Form_pg_constraint form =
			row != NULL ? (Form_pg_constraint) GETSTRUCT(row) : NULL;

		if (form != NULL && form->contype == type && form->convalidated &&
			get_rel_relkind(form->conrelid) == RELKIND_RELATION &&
			!is_part_of_own_key(form))
			rows = lappend(rows, row);
	}
	return rows;
}

/* After a run of the statement.  The steps are in the order of the server's work. */
void
plan_steps(DdlPlan *plan, const Made *made)
{
	List *checks = constraints_made(made, CONSTRAINT_CHECK);
	ListCell *cell;
	ListCell *check;

	plan->steps = NIL;
	foreach(cell, made->indexes)
		plan_index(plan, lfirst_oid(cell));

	foreach(cell, plan->only_indexes ? NIL : plan->tables)
	{
		Oid table = lfirst_oid(cell);
		List *own = NIL;

		foreach(check, checks)
		{
			if (((Form_pg_constraint) GETSTRUCT((HeapTuple) lfirst(check)))
					->conrelid == table)
				own = lappend(own, lfirst(check));
		}
		plan_rows(plan, table,
				  list_nth(made->nullable, foreach_current_index(cell)), own);
	}

	foreach(cell, constraints_made(made, CONSTRAINT_FOREIGN))
		plan_foreign_key(plan, lfirst(cell));
}

/* The first step that goes this way, or NULL. */
const Step *
plan_find(const DdlPlan *plan, Way way)
{
	ListCell *cell;

	foreach(cell, plan->steps)
	{
		if (((Step *) lfirst(cell))->way == way)
			return lfirst(cell);
	}
	return NULL;
}

/* The names in a DROP INDEX; NIL for any other statement. */
List *
plan_dropped_indexes(const Node *node)
{
	const DropStmt *drop = (const DropStmt *) node;

	return IsA(node, DropStmt) && drop->removeType == OBJECT_INDEX
			   ? drop->objects
			   : NIL;
}

/*
 * The index of this name, if DROP INDEX can leave it in service for a while.  One
 * that enforces anything cannot stay, and the statement gives its own errors.
 */
Oid
plan_retirement(List *name, bool *big)
{
	Oid index = list_length(name) <= 2
					? relation_find(makeRangeVarFromNameList(name))
					: InvalidOid;
	HeapTuple row = SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(index));
	Form_pg_index form = row != NULL ? (Form_pg_index) GETSTRUCT(row) : NULL;

	if (form == NULL || form->indisunique || form->indisexclusion ||
		!form->indisvalid || !can_go_online(form->indrelid) ||
		!relation_is_old(index) || get_rel_relispartition(index) ||
		object_users(RelationRelationId, index) != NIL)
		return InvalidOid;
	*big = is_big(relation_family(form->indrelid));
	return index;
}
