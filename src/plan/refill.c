/*
 * refill.c
 *	  The online form of what writes every row: UPDATE, a volatile default, and a
 *	  change of type.
 *
 * Each comes down to an update in batches.  When in doubt there is no SQL, since
 * a recipe that loses a value is worse than none.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/dependency.h"
#include "catalog/namespace.h"
#include "catalog/pg_attrdef.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_trigger.h"
#include "commands/comment.h"
#include "commands/defrem.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/analyze.h"
#include "parser/parse_coerce.h"
#include "parser/parse_collate.h"
#include "parser/parse_expr.h"
#include "parser/parse_relation.h"
#include "parser/parse_type.h"
#include "rewrite/rewriteHandler.h"
#include "utils/attoptcache.h"
#include "utils/builtins.h"
#include "utils/formatting.h"
#include "utils/rls.h"
#include "utils/ruleutils.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

#include "base/compat.h"
#include "plan/rewrite.h"
#include "plan/sqltext.h"
#include "plan/traits.h"
#include "server/owntable.h"
#include "server/relation.h"

#define ADVICE_ENUM                                                            \
	"Change the enum in place, with ALTER TYPE and ADD VALUE or RENAME VALUE, which touch no row. To retire a value, leave it in the type and forbid it with a check."
#define ADVICE_KEY                                                             \
	"Follow \"Running out of integer keys\" in dbcoord's docs/rewrites.md, which also moves the sequence, the primary key and the foreign keys to a new column."

/* The quoted columns of a unique key that has no NULLs and is not assigned. */
static List *
key_of(Relation table, Bitmapset *assigned)
{
	ListCell *cell;

	foreach(cell, RelationGetIndexList(table))
	{
		Bitmapset *columns = index_key_columns(lfirst_oid(cell));
		Form_pg_index index = (Form_pg_index) GETSTRUCT(
			SearchSysCacheCopy1(INDEXRELID,
								ObjectIdGetDatum(lfirst_oid(cell))));
		bool serves = index->indisunique && index->indisvalid &&
					  index->indimmediate &&
					  index_expressions(index->indexrelid, true) == NIL &&
					  !bms_overlap(columns, assigned);
		List *names = NIL;

		for (int i = 0; serves && (i = bms_next_member(columns, i)) > 0;)
		{
			serves = TupleDescAttr(table->rd_att, i - 1)->attnotnull;
			emit(names, "%s",
				 quote_identifier(
					 get_attname(table->rd_id, (AttrNumber) i, false)));
		}
		if (serves)
			return names;
	}
	give_up("batches need a unique key without NULLs that they leave alone");
}

/*
 * Plain batches commit before their first row, since that commit reads all the
 * keys, and no row should stay locked meanwhile.
 */
static void
backfill(Rewrite *rewrite, const char *set, const char *where,
		 Bitmapset *assigned)
{
	Relation table = rewrite->table;
	List *key = key_of(table, assigned);
	Oid own =
		rewrite->stock ? InvalidOid : own_relation_if_installed("coord_steps");

	if (table->rd_rel->relforcerowsecurity ||
		check_enable_rls(table->rd_id, InvalidOid, true) == RLS_ENABLED)
		give_up("row security could hide rows from the batches");
	if (table->rd_rules != NULL ||
		(table->rd_rel->relkind == RELKIND_RELATION &&
		 has_subclass(table->rd_id)))
		give_up("the table has rules or children");

	if (OidIsValid(own))
		emit(rewrite->sql, "CALL %s(%s, %s, %s, batch_ms => 20)",
			 quote_qualified_identifier(RelationIsVisible(own)
											? NULL
											: get_namespace_name(
												  get_rel_namespace(own)),
										"coord_backfill"),
			 sql_quote(rewrite->name), sql_quote(set), sql_quote(where));
	else
		emit(
			rewrite->sql, "DO %s",
			sql_quote(psprintf(
				"#variable_conflict use_column\nDECLARE _row record; BEGIN\n"
				"  FOR _row IN SELECT %1$s, row_number() OVER () AS _n FROM %2$s WHERE %3$s LOOP\n"
				"    IF _row._n %% 1000 = 1 THEN COMMIT; END IF;\n"
				"    UPDATE %2$s SET %4$s WHERE (%1$s) = (_row.%5$s) AND (%3$s);\n"
				"  END LOOP;\nEND",
				joined(key, ", "), rewrite->name, where, set,
				joined(key, ", _row."))));
}

/* A trigger of the table or a partition with all these bits of tgtype, or NULL. */
static const char *
trigger_on(Relation table, int type)
{
	ListCell *cell;

	foreach(cell, relation_family(table->rd_id))
	{
		const TriggerDesc *all = rewrite_open(lfirst_oid(cell))->trigdesc;

		for (int i = 0; all != NULL && i < all->numtriggers; i++)
		{
			if (!all->triggers[i].tgisinternal &&
				(all->triggers[i].tgtype & type) == type)
				return all->triggers[i].tgname;
		}
	}
	return NULL;
}

/* Does the condition say that one of these columns is NULL? */
static bool
wants_null(Node *condition, Bitmapset *columns)
{
	ListCell *cell;

	foreach(cell, make_ands_implicit((Expr *) condition))
	{
		const NullTest *test = lfirst(cell);

		if (IsA(test, NullTest) && test->nulltesttype == IS_NULL &&
			IsA(test->arg, Var) &&
			bms_is_member(Max(((Var *) test->arg)->varattno, 0), columns))
			return true;
	}
	return false;
}

static bool
mentions_clock(const char *text)
{
	text = asc_tolower(text, strlen(text));
	return strstr(text, "now") || strstr(text, "current_") ||
		   strstr(text, "_timestamp") || strstr(text, "localtime");
}

/* Only what coord_backfill will not refuse, as far as can be told without rows. */
void
refill_update(Rewrite *rewrite, UpdateStmt *update, List *rtable)
{
	const char *set = sql_skip(sql_find(sql_skip(rewrite->text, 2), "SET"), 1);
	const char *where = sql_find(set, "WHERE");
	Query *query = transformStmt(make_parsestate(NULL), (Node *) update);
	Node *values = (Node *) query->targetList;
	Bitmapset *assigned = NULL;
	int reads = 0;
	bool repeats;
	ListCell *cell;

	if (update->withClause != NULL || update->fromClause != NIL ||
		query->returningList != NIL || update->relation->alias != NULL)
		give_up("batches take no WITH, FROM, RETURNING or alias");
	foreach(cell, rtable)
		reads +=
			lfirst_node(RangeTblEntry, cell)->relid == rewrite->table->rd_id;
	if (reads > 1 || contain_volatile_functions(query->jointree->quals))
		give_up("its result could depend on the batches");

	set = sql_cut(set, where);
	repeats = contain_volatile_functions(values) ||
			  trigger_on(rewrite->table,
						 TRIGGER_TYPE_BEFORE | TRIGGER_TYPE_UPDATE) != NULL ||
			  (contain_mutable_functions(values) && mentions_clock(set));
	foreach(cell, query->targetList)
	{
		if (!lfirst_node(TargetEntry, cell)->resjunk)
			assigned =
				bms_add_member(assigned, lfirst_node(TargetEntry, cell)->resno);
	}
	foreach(cell, pull_vars_of_level(values, 0))
		repeats |= lfirst_node(Var, cell)->varattno <= 0 ||
				   bms_is_member(lfirst_node(Var, cell)->varattno, assigned);
	if (repeats && !wants_null(query->jointree->quals, assigned))
		give_up(
			"a second run could change finished rows again, unless a condition such as \"new_column IS NULL\" leaves them out");
	if (contain_var_clause(values))
		rewrite->advice = ADVICE_BATCHES " " ADVICE_COPY;
	backfill(rewrite, set, *where != '\0' ? sql_skip(where, 1) : "true",
			 assigned);
}

/* ALTER TABLE fires no trigger, so the batches must not either. */
void
refill_column(Rewrite *rewrite, const char *column, const char *value)
{
	const char *trigger = trigger_on(rewrite->table, TRIGGER_TYPE_UPDATE);
	const TupleConstr *rules = rewrite->table->rd_att->constr;

	if (trigger != NULL)
		give_up("trigger %s would fire for every row", trigger);
	for (int i = 0; rules != NULL && i < rules->num_check; i++)
	{
		if (!rules->check[i].ccvalid)
			give_up("old rows may break constraint %s, which is NOT VALID",
					rules->check[i].ccname);
	}
	column = quote_identifier(column);
	backfill(rewrite, psprintf("%s = %s", column, value),
			 psprintf("%s IS NULL", column), NULL);
}

/* An expression on the table's columns, analyzed. */
Node *
refill_expression(const Rewrite *rewrite, Node *raw)
{
	ParseState *state = make_parsestate(NULL);
	Node *result;

	addNSItemToQuery(state,
					 addRangeTableEntryForRelation(state, rewrite->table,
												   AccessShareLock, NULL, false,
												   true),
					 false, true, true);
	result =
		transformExpr(state, copyObject(raw), EXPR_KIND_ALTER_COL_TRANSFORM);
	assign_expr_collations(state, result);
	return result;
}

static bool
is_enum(Oid type)
{
	return type_is_enum(type_is_array(type) ? get_element_type(type) : type);
}

/*
 * The column's plain indexes.  Gives up if more would be lost with the column.
 * From 18 on, *not_null is the name of that constraint.
 */
static List *
indexes_on(Rewrite *rewrite, HeapTuple row, const char **not_null)
{
	Form_pg_attribute column = (Form_pg_attribute) GETSTRUCT(row);
	List *indexes = NIL;
	List *others = NIL;
	const AttributeOpts *options =
		get_attribute_options(column->attrelid, column->attnum);
	bool no_target;
	Datum target = SysCacheGetAttr(ATTNUM, row, Anum_pg_attribute_attstattarget,
								   &no_target);
	ListCell *cell;

	foreach(cell, object_dependents(RelationRelationId, column->attrelid))
	{
		Form_pg_depend user = lfirst(cell);
		char kind = user->classid == RelationRelationId
						? get_rel_relkind(user->objid)
						: '\0';
		HeapTuple key =
			user->classid == ConstraintRelationId
				? SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(user->objid))
				: NULL;
		char type =
			key != NULL ? ((Form_pg_constraint) GETSTRUCT(key))->contype : '\0';

		if (user->refobjsubid != column->attnum ||
			(user->classid == AttrDefaultRelationId &&
			 user->deptype == DEPENDENCY_AUTO))
			continue;
		if (type == 'n')
			*not_null = get_constraint_name(user->objid);
		else if (kind == RELKIND_INDEX && !get_index_isreplident(user->objid) &&
				 !get_index_isclustered(user->objid) &&
				 GetComment(user->objid, RelationRelationId, 0) == NULL &&
				 !OidIsValid(get_index_constraint(user->objid)))
			indexes = list_append_unique_oid(indexes, user->objid);
		else
			others = list_append_unique(
				others, makeString(getObjectDescription(
							&(ObjectAddress){user->classid, user->objid,
											 user->objsubid},
							false)));
		if ((kind == RELKIND_SEQUENCE || type == CONSTRAINT_PRIMARY ||
			 type == CONSTRAINT_FOREIGN) &&
			(column->atttypid == INT2OID || column->atttypid == INT4OID))
			rewrite->advice = ADVICE_KEY;
	}
	if (others != NIL)
		give_up("more depends on the column: %s",
				joined(strings(others), ", "));
	if (column->attgenerated != '\0' || column->attinhcount > 0 ||
		has_subclass(column->attrelid) ||
		rewrite->table->rd_rel->relkind != RELKIND_RELATION)
		give_up(
			"the column is generated, or shared with partitions or children");
	if (!heap_attisnull(row, Anum_pg_attribute_attacl, NULL) ||
		(options != NULL && options->n_distinct != 0) ||
		(!no_target && DatumGetInt16(target) >= 0))
		give_up("the column has privileges or settings of its own");
	return indexes;
}

/* Keep the new column current.  Adds to "swap" what ends that. */
static void
add_trigger(Rewrite *rewrite, const char *new, const char *value, bool is_plain,
			List **swap)
{
	const char *table = RelationGetRelationName(rewrite->table);
	const char *name = makeObjectName(table, new, "fill");
	const char *function = quote_qualified_identifier(
		get_namespace_name(RelationGetNamespace(rewrite->table)), name);
	const char *other =
		trigger_on(rewrite->table, TRIGGER_TYPE_BEFORE | TRIGGER_TYPE_INSERT);

	if (other != NULL)
		give_up("trigger %s could change the column after it is copied", other);
	name = quote_identifier(name);
	new = quote_identifier(new);

	/* The result must not go by the settings of whoever writes a row. */
	emit(
		rewrite->sql,
		"CREATE FUNCTION %s() RETURNS trigger LANGUAGE plpgsql%s AS %s",
		function,
		is_plain
			? ""
			: " SET search_path FROM CURRENT SET TimeZone FROM CURRENT SET DateStyle FROM CURRENT SET IntervalStyle FROM CURRENT",
		sql_quote(
			is_plain
				? psprintf("BEGIN NEW.%s := NEW.%s; RETURN NEW; END", new,
						   value)
				: psprintf(
					  "#variable_conflict use_column\nBEGIN NEW.%s := (SELECT %s FROM (SELECT NEW.*) AS %s); RETURN NEW; END",
					  new, value, quote_identifier(table))));
	emit(
		rewrite->sql,
		"CREATE TRIGGER %s BEFORE INSERT OR UPDATE ON %s FOR EACH ROW EXECUTE FUNCTION %s()",
		name, rewrite->name, function);
	emit_alter(rewrite->sql, "ENABLE ALWAYS TRIGGER %s", name);
	emit(*swap, "DROP TRIGGER %s ON %s", name, rewrite->name);
	emit(*swap, "DROP FUNCTION %s()", function);
}

/* If so, even a change of type that rewrites no row reads them all. */
static bool
is_in_expression(Relation table, AttrNumber column)
{
	const TupleConstr *rules = table->rd_att->constr;
	Bitmapset *columns = NULL;
	ListCell *cell;

	for (int i = 0; rules != NULL && i < rules->num_check; i++)
		columns =
			bms_join(columns,
					 expression_columns(stringToNode(rules->check[i].ccbin)));
	foreach(cell, RelationGetIndexList(table))
	{
		if (index_expressions(lfirst_oid(cell), true) != NIL)
			columns = bms_join(columns, index_columns(lfirst_oid(cell)));
	}
	return bms_is_member(column, columns);
}

/* Is there a command of this type for the column, with a value or with none? */
static bool
has_command(List *commands, AlterTableType type, const char *column, bool value)
{
	ListCell *cell;

	foreach(cell, commands)
	{
		const AlterTableCmd *command = lfirst(cell);

		if (command->subtype == type && (command->def != NULL) == value &&
			strcmp(command->name, column) == 0)
			return true;
	}
	return false;
}

/* "text" is the command's.  False if it is one of several, and reads no row. */
bool
refill_type(Rewrite *rewrite, const AlterTableCmd *command, const char *text,
			List *commands)
{
	const ColumnDef *definition = (ColumnDef *) command->def;
	Relation table = rewrite->table;
	const char *schema = get_namespace_name(RelationGetNamespace(table));
	const char *old = quote_identifier(command->name);
	char *new = makeObjectName(command->name, NULL, "new");
	const char *using = sql_find(text, "USING");
	const char *type_text = rewrite->text + definition->typeName->location;
	HeapTuple row = SearchSysCacheCopyAttName(table->rd_id, command->name);
	Form_pg_attribute column;
	bool drops_default =
		has_command(commands, AT_ColumnDefault, command->name, false);
	const char *not_null = NULL;
	const char *comment;
	List *swap = NIL;
	List *indexes;
	Node *value;
	Oid type;
	int32 typmod;
	ListCell *cell;

	if (row == NULL || get_attnum(table->rd_id, new) != InvalidAttrNumber)
		give_up("the table must have a column %s, and no %s", old, new);
	column = (Form_pg_attribute) GETSTRUCT(row);
	typenameTypeIdAndMod(NULL, definition->typeName, &type, &typmod);
	value = *using != '\0'
				? refill_expression(rewrite, definition->raw_default)
				: (Node *) makeVar(1, column->attnum, column->atttypid,
								   column->atttypmod, column->attcollation, 0);
	value =
		coerce_to_target_type(NULL, value, exprType(value), type, typmod,
							  COERCION_ASSIGNMENT, COERCE_IMPLICIT_CAST, -1);
	value = (Node *) expression_planner((Expr *) value);
	while (value != NULL && IsA(value, RelabelType))
		value = (Node *) ((RelabelType *) value)->arg;
	if (list_length(commands) > 1 && value != NULL && IsA(value, Var) &&
		((Var *) value)->varattno == column->attnum &&
		!is_in_expression(table, column->attnum))
		return false;

	if (is_enum(column->atttypid) && is_enum(type))
	{
		rewrite->advice = ADVICE_ENUM;
		give_up("it puts another type in the enum's place");
	}
	indexes = indexes_on(rewrite, row, &not_null);
	if (drops_default &&
		has_command(commands, AT_ColumnDefault, command->name, true))
		give_up("the swap would also have to replace the default");
	if (contain_volatile_functions(value) || domain_has_constraints(type) ||
		get_typdefault(type) != NULL)
		give_up(
			"its USING is volatile, or its type has a constraint or a default");

	emit_alter(rewrite->sql, "ADD %s %s", quote_identifier(new),
			   sql_cut(type_text, Min(sql_find(type_text, "USING"),
									  sql_find(type_text, ","))));
	text = *using != '\0' ? sql_skip(using, 1) : old;
	add_trigger(rewrite, new, text,
				*using == '\0' && !contain_mutable_functions(value), &swap);
	refill_column(rewrite, new, text);
	if (has_command(commands, AT_DropNotNull, command->name, false))
		not_null = NULL;
	else if (column->attnotnull)
		rewrite_not_null(rewrite, &rewrite->sql, new);

	emit_alter(swap, "DROP %s", old);
	emit_alter(swap, "RENAME %s TO %s", quote_identifier(new), old);
	if (column->atthasdef && !drops_default)
		emit_alter(swap, "ALTER %s SET DEFAULT %s", old,
				   deparse_expression(build_column_default(table,
														   column->attnum),
									  NIL, false, false));
	if (not_null != NULL)
		emit_alter(swap, "RENAME CONSTRAINT %s TO %s",
				   quote_identifier(ChooseConstraintName(
					   RelationGetRelationName(table), new, "not_null",
					   RelationGetNamespace(table), NIL)),
				   quote_identifier(not_null));
	if ((comment = GetComment(table->rd_id, RelationRelationId,
							  column->attnum)) != NULL)
		emit(swap, "COMMENT ON COLUMN %s.%s IS %s", rewrite->name, old,
			 quote_literal_cstr(comment));
	foreach(cell, indexes)
	{
		const char *name = get_rel_name(lfirst_oid(cell));
		const char *copy =
			ChooseRelationName(name, NULL, "new", RelationGetNamespace(table),
							   false);
		const char *create = pg_get_indexdef_string(lfirst_oid(cell));
		const char *keys = sql_find(create, "(");

		emit(rewrite->sql, "%s INDEX CONCURRENTLY %s %s %s",
			 sql_cut(create, sql_find(create, "INDEX")), quote_identifier(copy),
			 sql_cut(sql_find(create, "ON"), keys),
			 sql_rename(keys, old, quote_identifier(new)));
		emit(swap, "ALTER INDEX %s RENAME TO %s",
			 quote_qualified_identifier(schema, copy), quote_identifier(name));
	}
	emit(rewrite->sql, "DO %s",
		 sql_quote(psprintf("BEGIN\n  %s;\nEND", joined(swap, ";\n  "))));
	emit(rewrite->sql, "ANALYZE %s (%s)", rewrite->name, old);
	return true;
}
