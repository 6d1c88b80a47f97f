/*
 * rewrite.c
 *	  The online form, by hand, of CREATE INDEX and ALTER TABLE.
 *
 * All that can stay in one ALTER TABLE does, so a constraint that replaces
 * another leaves no gap.  A partitioned table takes neither CONCURRENTLY nor
 * NOT VALID.  So its partitions come first, and it then adopts what they have.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_inherits.h"
#include "commands/defrem.h"
#include "common/string.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "parser/parse_type.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/syscache.h"
#include "utils/typcache.h"

#include "base/compat.h"
#include "plan/rewrite.h"
#include "plan/sqltext.h"
#include "plan/traits.h"
#include "server/relation.h"

char *
joined(List *strings, const char *separator)
{
	StringInfo result = makeStringInfo();

	for (int i = 0; i < list_length(strings); i++)
		appendStringInfo(result, "%s%s", i > 0 ? separator : "",
						 (char *) list_nth(strings, i));
	return result->data;
}

/* Advice is not worth a wait. */
Relation
rewrite_open(Oid relid)
{
	if (!ConditionalLockRelationOid(relid, AccessShareLock))
		give_up("others had locked table %s", get_rel_name(relid));
	return table_open(relid, NoLock);
}

/* The partitions that have rows, open. */
static List *
leaves(const Rewrite *rewrite)
{
	List *tables = NIL;
	ListCell *cell;

	if (rewrite->table->rd_rel->relkind != RELKIND_PARTITIONED_TABLE)
		return NIL;
	foreach(cell, relation_family(RelationGetRelid(rewrite->table)))
	{
		if (get_rel_relkind(lfirst_oid(cell)) == RELKIND_RELATION)
			tables = lappend(tables, rewrite_open(lfirst_oid(cell)));
	}
	return tables;
}

/* The plain statement might adopt an index that the partition has already. */
static const char *
leaf_to_index(Relation leaf, List *columns)
{
	const char *name = relation_qualified_name(RelationGetRelid(leaf));
	Bitmapset *wanted = NULL;
	ListCell *cell;

	foreach(cell, columns)
	{
		if (lfirst(cell) != NULL)
			wanted =
				bms_add_member(wanted, get_attnum(leaf->rd_id, lfirst(cell)));
	}
	foreach(cell, RelationGetIndexList(leaf))
	{
		FormData_pg_class index = relation_form(lfirst_oid(cell));

		if (!index.relispartition && index.relnatts == list_length(columns) &&
			bms_is_subset(wanted, index_columns(index.oid)))
			give_up("partition %s has a similar index, %s", name,
					NameStr(index.relname));
	}
	return name;
}

static void
rewrite_index(Rewrite *rewrite, const IndexStmt *index)
{
	const char *text = rewrite->text;
	const char *create = index->unique ? "CREATE UNIQUE INDEX" : "CREATE INDEX";
	const char *rest = Min(sql_find(text, "USING"), sql_find(text, "("));
	List *columns = NIL;
	ListCell *cell;

	foreach(cell,
			list_concat_copy(index->indexParams, index->indexIncludingParams))
		columns = lappend(columns, lfirst_node(IndexElem, cell)->name);
	foreach(cell, leaves(rewrite))
		emit(rewrite->sql, "%s CONCURRENTLY ON %s %s", create,
			 leaf_to_index(lfirst(cell), columns), rest);

	if (rewrite->table->rd_rel->relkind == RELKIND_PARTITIONED_TABLE)
		emit(rewrite->sql, "%s", text);
	else
		emit(rewrite->sql, "%s CONCURRENTLY %s", create,
			 sql_skip(sql_find(text, "INDEX"), 1));
}

/* SET NOT NULL needs no scan where a valid check says the same. */
void
rewrite_not_null(Rewrite *rewrite, List **sql, const char *column)
{
	Relation table = rewrite->table;
	const char *check = quote_identifier(
		ChooseConstraintName(RelationGetRelationName(table), column, "is_set",
							 RelationGetNamespace(table), NIL));

	column = quote_identifier(column);
	emit_alter(*sql,
			   "ADD CONSTRAINT %s CHECK (%s IS DISTINCT FROM NULL) NOT VALID",
			   check, column);
	emit_alter(*sql, "VALIDATE CONSTRAINT %s", check);
	emit_alter(*sql, "ALTER %s SET NOT NULL", column);
	emit_alter(*sql, "DROP CONSTRAINT %s", check);
}

static void
require_for_key(Rewrite *rewrite, const char *column)
{
	HeapTuple row = SearchSysCacheCopyAttName(rewrite->table->rd_id, column);

	if (row == NULL || !((Form_pg_attribute) GETSTRUCT(row))->attnotnull)
		rewrite_not_null(rewrite, &rewrite->sql, column);
}

/* The name that the server would give, after the statement's drops. */
static char *
choose_name(Rewrite *rewrite, Relation table, List *columns, const char *label)
{
	const char *own = RelationGetRelationName(table);
	const char *part = columns != NIL ? joined(columns, "_") : NULL;
	char *name = makeObjectName(own, part, label);
	Oid schema = RelationGetNamespace(table);

	if (!list_member(rewrite->dropped, makeString(name)))
		name = strcmp(label, "key") == 0 || strcmp(label, "pkey") == 0
				   ? ChooseRelationName(own, part, label, schema, true)
				   : ChooseConstraintName(own, part, label, schema, NIL);
	if (list_member(rewrite->chosen, makeString(name)) ||
		(rewrite->drops_column && !pg_str_endswith(name, label)))
		give_up("it does not name its constraints");
	rewrite->chosen = lappend(rewrite->chosen, makeString(name));
	return name;
}

List *
strings(List *values)
{
	List *result = NIL;

	for (int i = 0; i < list_length(values); i++)
		result = lappend(result, strVal(list_nth(values, i)));
	return result;
}

/* From a keyword to the end of the parentheses that follow it, or "". */
static char *
clause(const char *text, const char *word)
{
	const char *start = sql_find(text, word);
	const char *inside = sql_skip(sql_find(start, "("), 1);

	return *start != '\0'
			   ? psprintf(" %s)", sql_cut(start, sql_find(inside, ")")))
			   : "";
}

/* "text" is the key as a table constraint, without its name. */
static void
rewrite_key(Rewrite *rewrite, const Constraint *key, List *keys,
			const char *text)
{
	bool primary = key->contype == CONSTR_PRIMARY;
	List *columns = list_concat_copy(keys, strings(key->including));
	const char *tail =
		Min(sql_find(text, "DEFERRABLE"), sql_find(text, "INITIALLY"));
	const char *definition = psprintf(
		"%s%s%s%s%s%s", clause(text, "("), clause(text, "INCLUDE"),
		key_nulls_are_equal(key) ? " NULLS NOT DISTINCT" : "",
		clause(text, "WITH"), key->indexspace != NULL ? " TABLESPACE " : "",
		key->indexspace != NULL ? quote_identifier(key->indexspace) : "");
	const char *kind = primary ? "PRIMARY KEY" : "UNIQUE";
	ListCell *cell;

	if (sql_find(text, "NOT") < tail &&
		sql_skip(sql_find(text, "NOT"), 1) == tail)
		tail = "";
	foreach(cell, primary ? keys : NIL)
		require_for_key(rewrite, lfirst(cell));

	foreach(cell, lappend(leaves(rewrite), rewrite->table))
	{
		Relation table = lfirst(cell);
		bool is_leaf = table != rewrite->table;
		const char *target =
			is_leaf ? leaf_to_index(table, columns) : rewrite->name;
		const char *name =
			!is_leaf && key->conname != NULL
				? key->conname
				: choose_name(rewrite, table, primary ? NIL : columns,
							  primary ? "pkey" : "key");
		const char *index = name;
		char *add =
			psprintf("ADD CONSTRAINT %s %s", quote_identifier(name), text);

		/* The key that it replaces may have the name.  USING INDEX renames. */
		if (OidIsValid(get_relname_relid(name, RelationGetNamespace(table))))
			index = ChooseRelationName(name, NULL, "new",
									   RelationGetNamespace(table), true);
		if (is_leaf && rewrite->dropped != NIL)
			give_up("it also drops a constraint of a partitioned table");
		if (table->rd_rel->relkind == RELKIND_RELATION)
		{
			emit(rewrite->sql, "CREATE UNIQUE INDEX CONCURRENTLY %s ON %s%s",
				 quote_identifier(index), target, definition);
			add =
				psprintf("ADD CONSTRAINT %s %s USING INDEX %s%s%s",
						 quote_identifier(name), kind, quote_identifier(index),
						 *tail != '\0' ? " " : "", tail);
		}
		if (is_leaf)
			emit(rewrite->sql, "ALTER TABLE %s %s", target, add);
		else
			emit(rewrite->commands, "%s", add);
	}
}

static bool
find_columns(Node *node, void *columns)
{
	if (node != NULL && IsA(node, ColumnRef) &&
		IsA(llast(((ColumnRef *) node)->fields), String))
		*(List **) columns =
			list_append_unique(*(List **) columns,
							   llast(((ColumnRef *) node)->fields));
	return raw_expression_tree_walker(node, find_columns, columns);
}

/* A check or a foreign key, whose "text" is as for rewrite_key. */
static void
rewrite_validated(Rewrite *rewrite, const Constraint *constraint, List *columns,
				  const char *text)
{
	bool foreign = constraint->contype == CONSTR_FOREIGN;
	const char *name =
		quote_identifier(constraint->conname != NULL
							 ? constraint->conname
							 : choose_name(rewrite, rewrite->table, columns,
										   foreign ? "fkey" : "check"));
	ListCell *cell;

	if (!foreign || rewrite->table->rd_rel->relkind == RELKIND_RELATION)
	{
		emit(rewrite->commands, "ADD CONSTRAINT %s %s NOT VALID", name, text);
		emit_alter(rewrite->after, "VALIDATE CONSTRAINT %s", name);
		return;
	}
	if (rewrite->dropped != NIL)
		give_up("it also drops a constraint of a partitioned table");
	foreach(cell, leaves(rewrite))
	{
		char *leaf = relation_qualified_name(((Relation) lfirst(cell))->rd_id);

		emit(rewrite->sql, "ALTER TABLE %s ADD CONSTRAINT %s %s NOT VALID",
			 leaf, name, text);
		emit(rewrite->sql, "ALTER TABLE %s VALIDATE CONSTRAINT %s", leaf, name);
	}
	emit(rewrite->commands, "ADD CONSTRAINT %s %s", name, text);
}

/* "column" is the one that it is written with, or NULL. */
static void
rewrite_constraint(Rewrite *rewrite, const Constraint *constraint,
				   const char *end, char *column)
{
	const char *whole = sql_cut(rewrite->text + constraint->location, end);
	const char *text = sql_skip(whole, constraint->conname != NULL ? 2 : 0);
	ConstrType type = constraint->contype;
	bool is_key = type == CONSTR_PRIMARY || type == CONSTR_UNIQUE;
	List *columns = column != NULL ? list_make1(column)
								   : strings(is_key ? constraint->keys
													: constraint->fk_attrs);

	if (constraint->skip_validation || constraint->indexname != NULL)
	{
		Oid table = rewrite->table->rd_id;
		Bitmapset *keys =
			type != CONSTR_PRIMARY
				? NULL
				: index_key_columns(
					  get_relname_relid(constraint->indexname,
										get_rel_namespace(table)));

		for (int i = 0; (i = bms_next_member(keys, i)) > 0;)
			require_for_key(rewrite, get_attname(table, (AttrNumber) i, false));
		emit(rewrite->commands, "ADD %s", whole);
	}
	else if (type == CONSTR_CHECK)
	{
		List *used = NIL;

		(void) find_columns(constraint->raw_expr, &used);
		rewrite_validated(rewrite, constraint,
						  list_length(used) == 1 ? strings(used) : NIL, text);
	}
	else if (type == CONSTR_FOREIGN)
		rewrite_validated(rewrite, constraint, columns,
						  column != NULL
							  ? psprintf("FOREIGN KEY (%s) %s",
										 quote_identifier(column), text)
							  : text);
	else if (is_key && !key_is_temporal(constraint))
	{
		const char *rest = sql_skip(text, type == CONSTR_PRIMARY ? 2 : 1);

		if (pg_strncasecmp(rest, "NULLS", 5) == 0)
			rest = sql_skip(sql_find(rest, "DISTINCT"), 1);
		rewrite_key(rewrite, constraint, columns,
					column != NULL ? psprintf("%s (%s) %s", sql_cut(text, rest),
											  quote_identifier(column), rest)
								   : text);
	}
	else
		give_up("this has no online form: %s", text);
}

static bool
is_attribute(const Constraint *constraint)
{
	return constraint->contype >= CONSTR_ATTR_DEFERRABLE &&
		   constraint->contype <= CONSTR_ATTR_IMMEDIATE;
}

/* The column comes bare, or with a default that the server stores just once. */
static void
rewrite_column(Rewrite *rewrite, const ColumnDef *column, const char *start,
			   const char *end)
{
	Oid type = LookupTypeNameOid(NULL, column->typeName, true);
	List *parts = NIL;
	List *later = NIL;
	const Constraint *required = NULL;
	const char *computed = NULL;

	if (!OidIsValid(type) || domain_has_constraints(type))
		give_up("a column of type %s is filled as it is added",
				TypeNameToString(column->typeName));
	if (get_attnum(rewrite->table->rd_id, column->colname) != InvalidAttrNumber)
		give_up("the table has a column %s already", column->colname);

	/* From the last to the first, since each ends where the next begins. */
	for (int i = list_length(column->constraints) - 1; i >= 0; i--)
	{
		Constraint *constraint = list_nth(column->constraints, i);
		const char *at = rewrite->text + constraint->location;

		if (column->collClause != NULL &&
			column->collClause->location > constraint->location)
			give_up("COLLATE does not come right after the type");
		if (is_attribute(constraint))
			continue;
		if (constraint->contype == CONSTR_DEFAULT &&
			contain_volatile_functions(
				refill_expression(rewrite, constraint->raw_expr)))
			computed = sql_cut(sql_find(at, "DEFAULT"), end);
		else if (constraint->contype == CONSTR_DEFAULT ||
				 constraint->contype == CONSTR_NULL ||
				 constraint->contype == CONSTR_NOTNULL)
			parts = lcons(sql_cut(at, end), parts);
		else
			later = lcons(constraint, lcons(unconstify(char *, end), later));
		if (constraint->contype == CONSTR_NOTNULL)
			required = constraint;
		end = at;
	}

	if (computed == NULL)
		emit_alter(rewrite->sql, "%s",
				   joined(lcons(sql_cut(start, end), parts), " "));
	else
	{
		emit_alter(rewrite->sql, "%s, ALTER %s SET %s", sql_cut(start, end),
				   quote_identifier(column->colname), computed);
		refill_column(rewrite, column->colname, "DEFAULT");
		if (required != NULL && required->conname != NULL)
			give_up("its NOT NULL has a name");
		if (required != NULL)
			rewrite_not_null(rewrite, &rewrite->sql, column->colname);
	}
	for (int i = 0; i < list_length(later); i += 2)
		rewrite_constraint(rewrite, list_nth(later, i), list_nth(later, i + 1),
						   column->colname);
}

/* In the server's order: types, then columns, and then what may need them. */
static void
rewrite_alter_table(Rewrite *rewrite, const AlterTableStmt *alter)
{
	const RangeVar *name = alter->relation;
	const char *first = sql_skip(rewrite->text + name->location,
								 name->catalogname != NULL	? 5
								 : name->schemaname != NULL ? 3
															: 1);
	ListCell *cell;

	if (*first == '*' || *first == ')')
		first = sql_skip(first, 1);
	foreach(cell, alter->cmds)
	{
		const AlterTableCmd *command = lfirst(cell);

		rewrite->drops_column |= command->subtype == AT_DropColumn;
		if (command->subtype == AT_DropConstraint)
			rewrite->dropped =
				lappend(rewrite->dropped, makeString(command->name));
	}

	for (int pass = 0; pass < 2; pass++)
	{
		const char *start = first;

		foreach(cell, alter->cmds)
		{
			const AlterTableCmd *command = lfirst(cell);
			const char *end = sql_find(start, ",");
			const char *text = sql_cut(start, end);
			const char *own = start;

			start = sql_skip(end, 1);
			if (pass != (command->subtype != AT_AddColumn &&
						 command->subtype != AT_AlterColumnType))
				continue;
			if (command->subtype == AT_AddColumn)
				rewrite_column(rewrite, (ColumnDef *) command->def, own, end);
			else if (command->subtype == AT_AlterColumnType)
			{
				if (!refill_type(rewrite, command, text, alter->cmds))
					emit(rewrite->commands, "%s", text);
				else if (own != first)
					give_up("the change of type is not the first thing in it");
			}
			else if (command->subtype == AT_AddConstraint)
				rewrite_constraint(rewrite, (Constraint *) command->def, end,
								   NULL);
			else if (command->subtype == AT_SetNotNull)
				rewrite_not_null(rewrite, &rewrite->after, command->name);
			else if (command->subtype == AT_ValidateConstraint)
				emit_alter(rewrite->after, "%s", text);
			else if (command->subtype == AT_ColumnDefault ||
					 command->subtype == AT_DropNotNull ||
					 command->subtype == AT_DropColumn ||
					 command->subtype == AT_DropConstraint)
				emit(rewrite->commands, "%s", text);
			else
				give_up("this has no online form: %s", text);
		}
	}
	if (rewrite->commands != NIL)
		emit_alter(rewrite->sql, "%s", joined(rewrite->commands, ", "));
	rewrite->sql = list_concat(rewrite->sql, rewrite->after);
}

/* The caller must roll back, which closes the tables.  "rtable" is a plan's. */
void
rewrite_statement(Rewrite *rewrite, Node *node, List *rtable)
{
	const RangeVar *name = IsA(node, IndexStmt) ? ((IndexStmt *) node)->relation
						   : IsA(node, UpdateStmt)
							   ? ((UpdateStmt *) node)->relation
							   : castNode(AlterTableStmt, node)->relation;
	Oid table = relation_find(name);

	if (!OidIsValid(table))
		return;
	rewrite->table = rewrite_open(table);
	rewrite->name = quote_qualified_identifier(name->schemaname, name->relname);
	if (!name->inh && has_subclass(table))
		give_up("it says ONLY of a table that has children");

	if (IsA(node, IndexStmt))
		rewrite_index(rewrite, (IndexStmt *) node);
	else if (IsA(node, UpdateStmt))
		refill_update(rewrite, (UpdateStmt *) node, rtable);
	else
		rewrite_alter_table(rewrite, (AlterTableStmt *) node);
}
