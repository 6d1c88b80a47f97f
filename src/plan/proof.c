/*
 * proof.c
 *	  Constraints that hold with no scan.
 *
 * While a transaction has changed no value in a table, two things are known of
 * its rows.  They meet the constraints that were valid before the transaction,
 * also those that it has dropped, since everyone else still obeys them.  And they
 * all have the same value in a column that it has added.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/indexing.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_proc.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "plan/proof.h"
#include "plan/traits.h"
#include "server/before.h"
#include "server/relation.h"
#include "server/verify.h"

#define constraint_of(row) ((Form_pg_constraint) GETSTRUCT((HeapTuple) (row)))

/* Every write takes this lock and keeps it, and a rewrite makes a new file. */
static bool
values_are_unchanged(Oid table)
{
	const FormData_pg_class *before = relation_before(table);

	return before != NULL && before->relkind == RELKIND_RELATION &&
		   before->relfilenode == relation_form(table).relfilenode &&
		   !(relation_locks(table) & LOCKBIT_ON(RowExclusiveLock));
}

bool
column_is_new(Oid table, AttrNumber column)
{
	const FormData_pg_class *before = relation_before(table);

	return before == NULL || column > before->relnatts;
}

static List *
constraints_before(Oid table, char type, bool valid)
{
	List *found = NIL;
	ListCell *cell;

	foreach(cell,
			rows_before(ConstraintRelationId, ConstraintRelidTypidNameIndexId,
						Anum_pg_constraint_conrelid, table))
	{
		if (constraint_of(lfirst(cell))->contype == type &&
			constraint_of(lfirst(cell))->convalidated == valid)
			found = lappend(found, lfirst(cell));
	}
	return found;
}

/* From 18 on there can be one, and it sets its column's flag all the same. */
static bool
has_invalid_not_null(Oid table)
{
	return constraints_before(table, 'n', false) != NIL;
}

static List *
columns_before(Oid table)
{
	return rows_before(AttributeRelationId, AttributeRelidNumIndexId,
					   Anum_pg_attribute_attrelid, table);
}

Expr *
check_expression(HeapTuple check)
{
	bool isnull;

	return stringToNode(TextDatumGetCString(
		SysCacheGetAttr(CONSTROID, check, Anum_pg_constraint_conbin, &isnull)));
}

Expr *
not_null_expression(const FormData_pg_attribute *column)
{
	NullTest *test = makeNode(NullTest);

	test->arg = (Expr *) makeVar(1, column->attnum, column->atttypid,
								 column->atttypmod, column->attcollation, 0);
	test->nulltesttype = IS_NOT_NULL;
	test->location = -1;
	return (Expr *) test;
}

/* Put its one value in the place of each new column. */
static Node *
fill_in(Node *node, Relation table)
{
	const Var *var = (Var *) node;
	Form_pg_attribute column;
	bool isnull;
	Datum value;

	if (node == NULL || !IsA(node, Var))
		return expression_tree_mutator(node, fill_in, table);
	if (!column_is_new(RelationGetRelid(table), var->varattno))
		return node;
	column = TupleDescAttr(RelationGetDescr(table), var->varattno - 1);
	if (column->attgenerated)
		return node;
	value = getmissingattr(RelationGetDescr(table), var->varattno, &isnull);
	return (Node *) makeConst(var->vartype, var->vartypmod, var->varcollid,
							  column->attlen, value, isnull, column->attbyval);
}

/* The form that the server's prover needs.  A check that gives NULL is met. */
static List *
clauses_of(Expr *check)
{
	return make_ands_implicit(
		canonicalize_qual((Expr *) eval_const_expressions(NULL, (Node *) check),
						  true));
}

static List *
known_clauses(Relation table, bool unchanged, List *added)
{
	const TupleConstr *now = RelationGetDescr(table)->constr;
	Oid relid = RelationGetRelid(table);
	List *known = NIL;
	ListCell *cell;

	for (int i = 0; now != NULL && i < now->num_check; i++)
	{
		Expr *check = stringToNode(now->check[i].ccbin);

		if (now->check[i].ccvalid && expression_is_fixed((Node *) check) &&
			!list_member_oid(added, get_relation_constraint_oid(
										relid, now->check[i].ccname, true)))
			known = list_concat(known, clauses_of(check));
	}
	if (!unchanged)
		return known;

	foreach(cell, constraints_before(relid, CONSTRAINT_CHECK, true))
	{
		Expr *check = check_expression(lfirst(cell));

		if (expression_is_fixed((Node *) check))
			known = list_concat(known, clauses_of(check));
	}
	foreach(cell, has_invalid_not_null(relid) ? NIL : columns_before(relid))
	{
		Form_pg_attribute column =
			(Form_pg_attribute) GETSTRUCT((HeapTuple) lfirst(cell));

		if (column->attnotnull && column->attnum > 0)
			known = lappend(known, not_null_expression(column));
	}
	return known;
}

/* "filled" is the test after fill_in. */
static bool
is_proved(Expr *test, Node *filled, List *known)
{
	List *clauses;
	const Const *result;

	/* The prover skips parts that the executor would evaluate, and fail on. */
	if (contain_var_clause(filled) && expression_can_fail(filled))
		return list_difference(clauses_of(test), known) == NIL;

	clauses = clauses_of((Expr *) filled);
	result = clauses != NIL ? linitial(clauses) : NULL;
	return result == NULL || (IsA(result, Const) && result->constisnull) ||
		   (expression_is_fixed((Node *) clauses) &&
			predicate_implied_by(clauses, known, true));
}

/* "added" are the constraints that the statement has marked valid on trust. */
List *
conditions_unproved(Oid relid, List *conditions, List *added)
{
	Relation table = table_open(relid, NoLock);
	bool unchanged = values_are_unchanged(relid);
	List *known = known_clauses(table, unchanged, added);
	List *unproved = NIL;
	ListCell *cell;

	foreach(cell, conditions)
	{
		Expr *test = ((Condition *) lfirst(cell))->test;

		if (!is_proved(test,
					   unchanged ? fill_in((Node *) test, table)
								 : (Node *) test,
					   known))
			unproved = lappend(unproved, lfirst(cell));
	}
	table_close(table, NoLock);
	return unproved;
}

typedef struct KeyColumns
{
	int count;
	AttrNumber own[INDEX_MAX_KEYS];
	AttrNumber referenced[INDEX_MAX_KEYS];
	Oid equals[INDEX_MAX_KEYS];
} KeyColumns;

static KeyColumns
key_columns(HeapTuple key)
{
	KeyColumns columns;

	deconstruct_foreign_key(key, &columns.count, columns.own,
							columns.referenced, columns.equals);
	return columns;
}

Bitmapset *
foreign_key_columns(HeapTuple key)
{
	KeyColumns columns = key_columns(key);
	Bitmapset *set = NULL;

	for (int i = 0; i < columns.count; i++)
		set = bms_add_member(set, columns.own[i]);
	return set;
}

/* Comparing a date with a timestamptz, for one, depends on the settings. */
bool
foreign_key_is_fixed(HeapTuple key)
{
	KeyColumns columns = key_columns(key);

	for (int i = 0; i < columns.count; i++)
	{
		if (op_volatile(columns.equals[i]) != PROVOLATILE_IMMUTABLE)
			return false;
	}
	return !constraint_is_temporal(constraint_of(key));
}

/* What it demands of the rows.  Its actions play no part in that. */
char *
foreign_key_signature(HeapTuple key)
{
	KeyColumns columns = key_columns(key);
	StringInfo text = makeStringInfo();

	appendStringInfo(text, "%u %c", constraint_of(key)->confrelid,
					 constraint_of(key)->confmatchtype);
	for (int i = 0; i < columns.count; i++)
		appendStringInfo(text, " %d %d %u", columns.own[i],
						 columns.referenced[i], columns.equals[i]);
	return text->data;
}

/* A change of collation needs no rewrite, and can part keys that were equal. */
static bool
keeps_collations(Oid table)
{
	ListCell *cell;

	foreach(cell, columns_before(table))
	{
		Form_pg_attribute before =
			(Form_pg_attribute) GETSTRUCT((HeapTuple) lfirst(cell));
		Oid type;
		int32 typmod;
		Oid collation;

		get_atttypetypmodcoll(table, before->attnum, &type, &typmod,
							  &collation);
		if (collation != before->attcollation)
			return false;
	}
	return true;
}

static bool
was_valid_before(HeapTuple key)
{
	Form_pg_constraint form = constraint_of(key);
	ListCell *cell;

	foreach(cell, constraints_before(form->conrelid, CONSTRAINT_FOREIGN, true))
	{
		/* A parent's key has a row for each partition that it refers to. */
		if (!OidIsValid(constraint_of(lfirst(cell))->conparentid) &&
			foreign_key_is_fixed(lfirst(cell)) &&
			strcmp(foreign_key_signature(lfirst(cell)),
				   foreign_key_signature(key)) == 0)
			return values_are_unchanged(form->confrelid) &&
				   keeps_collations(form->confrelid) &&
				   keeps_collations(form->conrelid);
	}
	return false;
}

/* If so, checking any one row is as good as checking them all. */
bool
foreign_key_is_proved(HeapTuple key)
{
	Form_pg_constraint form = constraint_of(key);
	KeyColumns columns = key_columns(key);
	Relation table;
	int constant = 0;
	bool has_null = false;

	if (!values_are_unchanged(form->conrelid) || !foreign_key_is_fixed(key))
		return false;

	table = table_open(form->conrelid, NoLock);
	for (int i = 0; i < columns.count; i++)
	{
		const Const *value =
			(Const *) fill_in((Node *) makeVar(1, columns.own[i], InvalidOid,
											   -1, InvalidOid, 0),
							  table);

		constant += IsA(value, Const);
		has_null |= IsA(value, Const) && value->constisnull;
	}
	table_close(table, NoLock);

	return constant == columns.count ||
		   (has_null && form->confmatchtype == FKCONSTR_MATCH_SIMPLE) ||
		   was_valid_before(key);
}
