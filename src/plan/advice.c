/*
 * advice.c
 *	  The online way to do a statement.
 *
 * The words go by the kind of statement.  The SQL needs the catalogs as they were
 * before it, and none can be read while an error is handled.  So a statement that
 * may be slow is studied before it runs, in a subtransaction that is rolled back.
 */
#include "postgres.h"

#include "parser/parser.h"
#include "utils/guc.h"

#include "base/compat.h"
#include "plan/advice.h"
#include "plan/rewrite.h"
#include "plan/sqltext.h"
#include "server/transaction.h"

/* An UPDATE with either estimate does not notice being studied. */
#define MANY_COST 1000
#define MANY_ROWS 100

#define ADVICE_REPACK                                                          \
	"Rewrite the table with a tool that does it online, such as pg_repack."

static const char *
for_constraint(const Constraint *constraint)
{
	if (constraint->skip_validation)
		return NULL;
	switch (constraint->contype)
	{
		case CONSTR_CHECK:
		case CONSTR_FOREIGN:
			return "Add the constraint NOT VALID, commit, and then validate it.";
		case CONSTR_PRIMARY:
		case CONSTR_UNIQUE:
			return "Build the index CONCURRENTLY, and add the key USING INDEX. The columns of a primary key must be NOT NULL by then.";
		case CONSTR_NOTNULL:
			return "Prove that there is no NULL with a check that is added NOT VALID and then validated. SET NOT NULL then needs no scan.";
		case CONSTR_EXCLUSION:
			return "An exclusion constraint cannot be added online. Add it at a quiet time, with a higher dbcoord.ddl_max_stall.";
		default:
			return NULL;
	}
}

static const char *
for_column(const ColumnDef *column)
{
	bool slow =
		strstr(strVal(llast(column->typeName->names)), "serial") != NULL;
	ListCell *cell;

	foreach(cell, column->constraints)
	{
		const Constraint *constraint = lfirst(cell);

		if (constraint->contype == CONSTR_GENERATED)
			return "Add a plain column and a trigger that computes it, commit, and fill the old rows in batches.";
		slow |= constraint->contype == CONSTR_DEFAULT
					? !IsA(constraint->raw_expr, A_Const)
					: constraint->contype != CONSTR_NULL &&
						  constraint->contype != CONSTR_NOTNULL;
	}
	return slow
			   ? "Add the column bare, and commit. Give it a volatile default by SET DEFAULT and fill the old rows in batches. Then add its constraints."
			   : NULL;
}

static const char *
for_command(const AlterTableCmd *command)
{
	switch (command->subtype)
	{
		case AT_AddColumn:
			return for_column((ColumnDef *) command->def);
		case AT_AddConstraint:
			return for_constraint((Constraint *) command->def);
		case AT_SetNotNull:
			return for_constraint(&(Constraint){.contype = CONSTR_NOTNULL});
		case AT_AlterColumnType:
			return "Add a column of the new type and a trigger that keeps it current, fill it in batches, and then swap the two.";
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

static List *
commands_of(const Node *node)
{
	return IsA(node, AlterTableStmt) ? ((const AlterTableStmt *) node)->cmds
									 : NIL;
}

static const char *
for_statement(const PlannedStmt *statement)
{
	const Node *node = statement->utilityStmt;
	ListCell *cell;

	if (node == NULL)
		return statement->commandType == CMD_UPDATE ? ADVICE_BATCHES : NULL;
	foreach(cell, commands_of(node))
	{
		if (for_command(lfirst(cell)) != NULL)
			return for_command(lfirst(cell));
	}
	switch (nodeTag(node))
	{
		case T_IndexStmt:
			return "Build the index CONCURRENTLY, outside a transaction block. For a partitioned table, do that on each partition first.";
		case T_ReindexStmt:
			return "Use REINDEX CONCURRENTLY, outside a transaction block.";
		case T_RefreshMatViewStmt:
			return "Use REFRESH MATERIALIZED VIEW CONCURRENTLY, in a transaction of its own.";
		case T_ClusterStmt:
		case T_VacuumStmt:
			return ADVICE_REPACK;
		default:
			return NULL;
	}
}

char *
advice_statement_text(const Subject *subject)
{
	int length = subject->statement->stmt_len;
	const char *text =
		subject->source != NULL
			? subject->source + Max(subject->statement->stmt_location, 0)
			: "";

	return length > 0 ? pnstrdup(text, length) : pstrdup(text);
}

typedef struct Study
{
	Subject *subject;
	Rewrite rewrite;
} Study;

/* A TransactionWork.  The text may be that of a rule's or a function's caller. */
static bool
parse_and_rewrite(void *arg)
{
	Subject *subject = ((Study *) arg)->subject;
	Rewrite *rewrite = &((Study *) arg)->rewrite;
	const PlannedStmt *plan = subject->statement;
	List *parsed;
	Node *node;

	/* The parser has given its notices already. */
	setting_override("client_min_messages", "error");
	rewrite->text = sql_cut(advice_statement_text(subject), NULL);
	parsed = raw_parser(rewrite->text, RAW_PARSE_DEFAULT);
	if (list_length(parsed) != 1)
		return false;
	node = linitial_node(RawStmt, parsed)->stmt;
	if (plan->utilityStmt != NULL
			? nodeTag(node) != nodeTag(plan->utilityStmt)
			: !plan->canSetTag || plan->commandType == CMD_SELECT)
		return false;
	if (subject->params != NULL && subject->params->numParams > 0 &&
		!IsA(node, IndexStmt) && !IsA(node, AlterTableStmt))
		give_up("it has parameters");

	if (IsA(node, IndexStmt) || IsA(node, AlterTableStmt) ||
		IsA(node, UpdateStmt))
	{
		subject->own_text = rewrite->text;
		rewrite_statement(rewrite, node, plan->rtable);
	}
	else if (IsA(node, InsertStmt) || IsA(node, DeleteStmt) ||
			 IsA(node, CreateTableAsStmt))
	{
		if (!IsA(node, DeleteStmt))
			rewrite->advice =
				"Commit the changes to the schema first. " ADVICE_COPY;
		emit(rewrite->sql, "%s", rewrite->text);
	}
	return false;
}

static void
study(Subject *subject)
{
	Study study = {subject, {.stock = subject->stock}};
	ErrorData *error = subtransaction_try(parse_and_rewrite, &study);
	const char *words = study.rewrite.advice != NULL
							? study.rewrite.advice
							: for_statement(subject->statement);

	/* Any other error is the statement's own, and it will raise that itself. */
	if (error != NULL && error_is_interruption(error))
		ReThrowError(error);
	if (error != NULL && error->sqlerrcode == ERRCODE_NO_REWRITE &&
		words != NULL)
		words = psprintf("%s There is no ready SQL, because %s.", words,
						 error->message);
	subject->by_hand = (Advice){words, error == NULL ? study.rewrite.sql : NIL};
	subject->is_studied = true;
}

/* Before the statement runs. */
void
advice_prepare(Subject *subject)
{
	const PlannedStmt *plan = subject->statement;
	const Node *node = plan->utilityStmt;

	if (node == NULL ? plan->commandType == CMD_UPDATE &&
						   (plan->planTree->total_cost >= MANY_COST ||
							outerPlan(plan->planTree)->plan_rows >= MANY_ROWS)
		: IsA(node, IndexStmt)
			? !((const IndexStmt *) node)->concurrent
			: IsA(node, AlterTableStmt) && for_statement(plan) != NULL)
		study(subject);
}

/* Would dbcoord do all of it online, if nothing came before it? */
static bool
is_online_alone(const Node *node)
{
	ListCell *cell;

	foreach(cell, commands_of(node))
	{
		const AlterTableCmd *command = lfirst(cell);
		const Constraint *added = (Constraint *) command->def;

		if (command->subtype == AT_AddColumn ||
			(command->subtype == AT_AddConstraint &&
			 (added->contype == CONSTR_EXCLUSION ||
			  (added->deferrable && added->contype != CONSTR_FOREIGN))))
			return false;
	}
	return true;
}

/*
 * After the statement, or "in_error" during it.  "why" is the plan's reason for
 * doing a step on the spot, or NULL.
 */
Advice
advice_for(Subject *subject, const char *why, bool in_error)
{
	const Node *node = subject->statement->utilityStmt;
	Advice advice = {for_statement(subject->statement)};

	/* What changes no catalog can as well be studied now. */
	if (!subject->is_studied && !in_error &&
		(node == NULL || IsA(node, CreateTableAsStmt)))
		study(subject);
	if (subject->is_studied)
		advice = subject->by_hand;
	if (why == NULL || subject->stock || node == NULL)
		return advice;

	if (strstr(why, "its transaction") == why && is_online_alone(node))
		return (Advice){
			psprintf(
				"An index, key or constraint is online if it comes first in its transaction. This one is not, because %s.",
				why),
			subject->own_text != NULL ? list_make1(pstrdup(subject->own_text))
									  : NIL};
	advice.advice = psprintf("This is not done online, because %s. %s", why,
							 advice.advice != NULL ? advice.advice : "");
	return advice;
}

/* The words are its first line.  NULL if there are none. */
const char *
advice_hint(Advice advice)
{
	if (advice.advice == NULL || advice.online_sql == NIL)
		return advice.advice;
	return psprintf("%s\nRun each of these in a transaction of its own:\n%s;",
					advice.advice, joined(advice.online_sql, ";\n"));
}
