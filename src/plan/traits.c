/*
 * traits.c
 *	  What an index or a constraint uses, and what can go wrong with it.
 *
 * These read only the catalogs, and take no lock on the index.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "access/transam.h"
#include "catalog/dependency.h"
#include "catalog/index.h"
#include "catalog/indexing.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_proc.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "plan/traits.h"
#include "server/relation.h"

List *
index_expressions(Oid index, bool with_predicate)
{
	HeapTuple row = SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(index));
	const AttrNumber columns[] = {Anum_pg_index_indexprs,
								  Anum_pg_index_indpred};
	List *expressions = NIL;

	for (int i = 0; HeapTupleIsValid(row) && i < 1 + with_predicate; i++)
	{
		bool isnull;
		Datum tree = SysCacheGetAttr(INDEXRELID, row, columns[i], &isnull);

		if (!isnull)
			expressions =
				lappend(expressions, stringToNode(TextDatumGetCString(tree)));
	}
	return expressions;
}

/* A definition that is written and read again can come out in another form. */
bool
indexes_compute_the_same(Oid one, Oid other)
{
	Identity before = become_owner(IndexGetRelation(one, false));
	bool same = equal(
		eval_const_expressions(NULL, (Node *) index_expressions(one, true)),
		eval_const_expressions(NULL, (Node *) index_expressions(other, true)));

	end_as_owner(before);
	return same;
}

/* By their numbers.  0 stands for the whole row, and for any system column. */
Bitmapset *
expression_columns(Node *expression)
{
	Bitmapset *columns = NULL;
	ListCell *cell;

	foreach(cell, pull_var_clause(expression, 0))
		columns =
			bms_add_member(columns, Max(lfirst_node(Var, cell)->varattno, 0));
	return columns;
}

Bitmapset *
index_columns(Oid index)
{
	HeapTuple row = SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(index));
	Bitmapset *columns =
		expression_columns((Node *) index_expressions(index, true));

	for (int i = 0; HeapTupleIsValid(row) &&
					i < ((Form_pg_index) GETSTRUCT(row))->indnatts;
		 i++)
	{
		AttrNumber column = ((Form_pg_index) GETSTRUCT(row))->indkey.values[i];

		if (column > 0)
			columns = bms_add_member(columns, column);
	}
	return columns;
}

/* Without those that it includes, or has in expressions. */
Bitmapset *
index_key_columns(Oid index)
{
	HeapTuple row = SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(index));
	Form_pg_index form = row != NULL ? (Form_pg_index) GETSTRUCT(row) : NULL;
	Bitmapset *columns = NULL;

	for (int i = 0; form != NULL && i < form->indnkeyatts; i++)
		columns = bms_add_member(columns, form->indkey.values[i]);
	return bms_del_member(columns, 0);
}

static bool
is_users(Oid function, void *context)
{
	return function >= FirstNormalObjectId;
}

static bool
calls_users_function(Node *node, void *context)
{
	return node != NULL &&
		   (IsA(node, CoerceToDomain) ||
			check_functions_in_node(node, is_users, NULL) ||
			expression_tree_walker(node, calls_users_function, NULL));
}

/* Does it mean the same for ever?  A user's function can be replaced. */
bool
expression_is_fixed(Node *expression)
{
	return !contain_mutable_functions(expression) &&
		   !calls_users_function(expression, NULL);
}

/* A leakproof function raises no error that depends on its arguments. */
static bool
function_can_fail(Oid function, void *context)
{
	switch (function)
	{
		case F_BTRIM_TEXT:
		case F_ENUM_EQ:
		case F_ENUM_NE:
		case F_JSONB_EXISTS:
		case F_JSONB_OBJECT_FIELD:
		case F_JSONB_OBJECT_FIELD_TEXT:
		case F_LENGTH_TEXT:
		case F_LOWER_TEXT:
		case F_MD5_TEXT:
		case F_NUMERIC_EQ:
		case F_NUMERIC_GE:
		case F_NUMERIC_GT:
		case F_NUMERIC_LE:
		case F_NUMERIC_LT:
		case F_NUMERIC_NE:
		case F_UPPER_TEXT:
			return false;
		default:
			return is_users(function, NULL) || !get_func_leakproof(function);
	}
}

static bool
node_can_fail(Node *node, void *context)
{
	if (node == NULL)
		return false;

	switch (nodeTag(node))
	{
		case T_ArrayCoerceExpr:
		case T_BoolExpr:
		case T_BooleanTest:
		case T_CaseExpr:
		case T_CaseTestExpr:
		case T_CoalesceExpr:
		case T_CollateExpr:
		case T_Const:
		case T_DistinctExpr:
		case T_FuncExpr:
		case T_List:
		case T_NullIfExpr:
		case T_NullTest:
		case T_OpExpr:
		case T_RelabelType:
		case T_ScalarArrayOpExpr:
		case T_Var:
			break;
		case T_ArrayExpr:
			if (((ArrayExpr *) node)->multidims)
				return true;
			break;
		default:
			return true;
	}
	return check_functions_in_node(node, function_can_fail, NULL) ||
		   expression_tree_walker(node, node_can_fail, NULL);
}

bool
expression_can_fail(Node *expression)
{
	return node_can_fail(expression, NULL);
}

/* Can one of its expressions raise an error on some row? */
bool
index_can_fail(Oid index)
{
	return expression_can_fail((Node *) index_expressions(index, true));
}

/* That, or a key may be too long for it. */
bool
index_can_refuse(Oid index)
{
	Oid type;

	for (AttrNumber column = 1; OidIsValid(type = get_atttype(index, column));
		 column++)
	{
		if (get_typlen(type) < 0)
			return true;
	}
	return index_can_fail(index);
}

/* The rows of pg_depend that have an object in this column and the next. */
static List *
dependencies(Oid index, AttrNumber column, Oid class, Oid object, bool all)
{
	Relation pg_depend = table_open(DependRelationId, AccessShareLock);
	List *found = NIL;
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple row;

	ScanKeyInit(&keys[0], column, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(class));
	ScanKeyInit(&keys[1], (AttrNumber) (column + 1), BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(object));
	scan = systable_beginscan(pg_depend, index, true, NULL, 2, keys);
	while ((row = systable_getnext(scan)) != NULL)
	{
		if (all ||
			((Form_pg_depend) GETSTRUCT(row))->deptype == DEPENDENCY_NORMAL)
			found = lappend(found, GETSTRUCT(heap_copytuple(row)));
	}
	systable_endscan(scan);
	table_close(pg_depend, AccessShareLock);
	return found;
}

/* The catalogs of all that it uses, but for its table and what is built in. */
List *
object_uses(Oid class, Oid object, Oid table)
{
	List *catalogs = NIL;
	ListCell *cell;

	foreach(cell, dependencies(DependDependerIndexId, Anum_pg_depend_classid,
							   class, object, false))
	{
		Form_pg_depend dependency = lfirst(cell);

		if (dependency->refclassid != RelationRelationId ||
			dependency->refobjid != table)
			catalogs = list_append_unique_oid(catalogs, dependency->refclassid);
	}
	return catalogs;
}

/* The rows of pg_depend that refer to an object, of every type. */
List *
object_dependents(Oid class, Oid object)
{
	return dependencies(DependReferenceIndexId, Anum_pg_depend_refclassid,
						class, object, true);
}

/* The relations that use an object, and InvalidOid for any other user. */
List *
object_users(Oid class, Oid object)
{
	List *users = NIL;
	ListCell *cell;

	foreach(cell, dependencies(DependReferenceIndexId,
							   Anum_pg_depend_refclassid, class, object, false))
	{
		Form_pg_depend dependency = lfirst(cell);

		users = lappend_oid(users, dependency->classid == RelationRelationId
									   ? dependency->objid
									   : InvalidOid);
	}
	return users;
}
