/*
 * advice.c
 *	  The online way to do a statement.
 *
 * Where it can, the advice is the statements to run, with the user's own names.
 * It reads no catalog, since it is wanted while an error is being handled.
 */
#include "postgres.h"

#include "nodes/parsenodes.h"
#include "nodes/plannodes.h"
#include "utils/builtins.h"

#include "base/compat.h"
#include "plan/advice.h"

#define ADVICE_REPACK                                                          \
	"Rewrite the table with a tool that does it online, such as pg_repack."

static const char *
quoted_table(const RangeVar *table)
{
	return quote_qualified_identifier(table->schemaname, table->relname);
}

static const char *
quoted_columns(List *names)
{
	StringInfo list = makeStringInfo();
	ListCell *cell;

	foreach(cell, names)
		appendStringInfo(list, "%s%s", list->len > 0 ? ", " : "",
						 quote_identifier(strVal(lfirst(cell))));
	return list->data;
}

static const char *
for_not_null(const RangeVar *table, const char *column)
{
	const char *alter = psprintf("ALTER TABLE %s", quoted_table(table));
	const char *check = quote_identifier(psprintf("%s_is_set", column));

	column = quote_identifier(column);
	return psprintf(
		"Run each in a transaction of its own: %s ADD CONSTRAINT %s CHECK (%s IS NOT NULL) NOT VALID; %s VALIDATE CONSTRAINT %s; %s ALTER %s SET NOT NULL; %s DROP CONSTRAINT %s;",
		alter, check, column, alter, check, alter, column, alter, check);
}

/* "keys" are those of a table's constraint, or else the one column. */
static const char *
for_key(const RangeVar *table, const Constraint *constraint, List *keys)
{
	bool primary = constraint->contype == CONSTR_PRIMARY;
	const char *name = constraint->conname;

	if (name == NULL)
		name = primary ? psprintf("%s_pkey", table->relname)
					   : psprintf("%s_%s_key", table->relname,
								  strVal(linitial(keys)));
	name = quote_identifier(name);
	return psprintf(
		"%sRun each outside a transaction block: CREATE UNIQUE INDEX CONCURRENTLY %s ON %s (%s); ALTER TABLE %s ADD CONSTRAINT %s %s USING INDEX %s;",
		primary ? "The columns must be NOT NULL first. " : "", name,
		quoted_table(table), quoted_columns(keys), quoted_table(table), name,
		primary ? "PRIMARY KEY" : "UNIQUE", name);
}

static const char *
for_constraint(const RangeVar *table, const Constraint *constraint)
{
	switch (constraint->contype)
	{
		case CONSTR_CHECK:
		case CONSTR_FOREIGN:
			if (constraint->skip_validation)
				return NULL;
			return psprintf(
				"Add the constraint with NOT VALID and commit, and then run ALTER TABLE %s VALIDATE CONSTRAINT %s.",
				quoted_table(table),
				constraint->conname != NULL
					? quote_identifier(constraint->conname)
					: "with its name");
		case CONSTR_PRIMARY:
		case CONSTR_UNIQUE:
			if (constraint->keys != NIL)
				return for_key(table, constraint, constraint->keys);
			return constraint->indexname != NULL
					   ? "Make the columns NOT NULL first, by way of a CHECK constraint that is added NOT VALID and then validated."
					   : "Add the column without the constraint. Then run CREATE UNIQUE INDEX CONCURRENTLY, and add the constraint USING INDEX.";
		case CONSTR_EXCLUSION:
			return "An exclusion constraint cannot be added online. Add it at a quiet time, with a higher dbcoord.ddl_max_stall.";
		default:
			return NULL;
	}
}

/* A constant default costs nothing, but we cannot tell that from here. */
static const char *
for_column(const RangeVar *table, const ColumnDef *column)
{
	const char *type = strVal(llast(column->typeName->names));
	bool computed = strstr(type, "serial") != NULL;
	const char *other = NULL;
	ListCell *cell;

	foreach(cell, column->constraints)
	{
		const Constraint *constraint = lfirst(cell);

		if (constraint->contype == CONSTR_GENERATED)
			return "Add a plain column and a trigger that computes it, commit, and fill the old rows with CALL coord_backfill().";
		computed |= constraint->contype == CONSTR_IDENTITY ||
					(constraint->contype == CONSTR_DEFAULT &&
					 !IsA(constraint->raw_expr, A_Const));
		if (other == NULL)
			other = for_constraint(table, constraint);
	}
	if (!computed)
		return other;
	return psprintf(
		"Add the column with no default, give it one with ALTER COLUMN SET DEFAULT, commit, and run: CALL coord_backfill(%s, %s, %s);",
		quote_literal_cstr(quoted_table(table)),
		quote_literal_cstr(
			psprintf("%s = DEFAULT", quote_identifier(column->colname))),
		quote_literal_cstr(
			psprintf("%s IS NULL", quote_identifier(column->colname))));
}

static const char *
for_command(const RangeVar *table, const AlterTableCmd *command)
{
	switch (command->subtype)
	{
		case AT_AddColumn:
			return for_column(table, (ColumnDef *) command->def);
		case AT_AddConstraint:
			return for_constraint(table, (Constraint *) command->def);
		case AT_SetNotNull:
			return for_not_null(table, command->name);
		case AT_AlterColumnType:
			return "Add a column of the new type and a trigger that keeps it current, fill it with CALL coord_backfill(), and then swap the two columns' names.";
		case AT_ValidateConstraint:
			return "Validate the constraint in a transaction of its own, where it blocks nobody.";
		case AT_AttachPartition:
			return "First give the table the parent's indexes, and a CHECK constraint that matches its bounds: add that NOT VALID, and validate it in a transaction of its own.";
		case AT_SetLogged:
		case AT_SetUnLogged:
		case AT_SetTableSpace:
			return ADVICE_REPACK;
		default:
			return NULL;
	}
}

static const char *
for_alter_table(const AlterTableStmt *statement)
{
	const char *advice = NULL;

	for (int i = 0; advice == NULL && i < list_length(statement->cmds); i++)
		advice = for_command(statement->relation, list_nth(statement->cmds, i));
	return advice;
}

static const char *
for_statement(const Node *node)
{
	switch (nodeTag(node))
	{
		case T_AlterTableStmt:
			return for_alter_table((const AlterTableStmt *) node);
		case T_IndexStmt:
			if (((const IndexStmt *) node)->unique)
				return "Use CREATE UNIQUE INDEX CONCURRENTLY, outside a transaction block.";
			return "Use CREATE INDEX CONCURRENTLY, outside a transaction block.";
		case T_ReindexStmt:
			return "Use REINDEX CONCURRENTLY, outside a transaction block.";
		case T_RefreshMatViewStmt:
			return "Use REFRESH MATERIALIZED VIEW CONCURRENTLY.";
		case T_ClusterStmt:
		case T_VacuumStmt:
			return ADVICE_REPACK;
		case T_PlannedStmt:
			if (((const PlannedStmt *) node)->commandType == CMD_UPDATE)
				return "Commit the changes to the schema first. Then update the rows in batches, with CALL coord_backfill(table, assignments, condition).";
			return NULL;
		default:
			return NULL;
	}
}

char *
advice_statement_text(const Subject *subject)
{
	int location = subject->statement->stmt_location;
	int length = subject->statement->stmt_len;
	const char *text =
		subject->source != NULL ? subject->source + Max(location, 0) : "";

	return length > 0 ? pnstrdup(text, length) : pstrdup(text);
}

/* Before the statement runs. */
void
advice_prepare(Subject *subject)
{
}

/* "why" is the plan's reason for doing a step on the spot, or NULL. */
Advice
advice_for(Subject *subject, const char *why, bool in_error)
{
	const Node *node = subject->statement->utilityStmt;
	const char *advice =
		for_statement(node != NULL ? node : (const Node *) subject->statement);

	if (why == NULL)
		return (Advice){advice};
	return (Advice){psprintf(
		"An index, key or constraint is online if it comes first in its transaction. This one is not, because %s.%s%s",
		why, advice != NULL ? " " : "", advice != NULL ? advice : "")};
}

const char *
advice_hint(Advice advice)
{
	return advice.advice;
}
