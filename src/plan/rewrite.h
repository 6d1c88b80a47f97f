/*
 * rewrite.h
 *	  Statements that do a statement's work without blocking its table for long.
 */
#ifndef DBCOORD_PLAN_REWRITE_H
#define DBCOORD_PLAN_REWRITE_H

#include "nodes/parsenodes.h"
#include "utils/rel.h"

#define ADVICE_BATCHES                                                         \
	"Commit the changes to the schema first. Then update the rows in batches, each in a transaction of its own."
#define ADVICE_COPY                                                            \
	"The copy misses what is written meanwhile. If you will drop its source, first have the application or a trigger write both."

typedef struct Rewrite
{
	const char
		*text; /* the statement, which the parse tree's locations are in */
	bool stock;
	Relation table;
	const char *name; /* of the table, as the statement has it */
	List *dropped;	  /* the constraints that the statement drops */
	bool drops_column;
	List *chosen; /* the names that it gives to constraints */

	/* The result is "sql", one ALTER TABLE of the "commands", and "after". */
	List *sql;
	List *commands;
	List *after;
	const char *advice; /* if there is better than for the kind of statement */
} Rewrite;

#define emit(list, ...) ((list) = lappend(list, psprintf(__VA_ARGS__)))

#define emit_alter(list, format, ...)                                          \
	emit(list, "ALTER TABLE %s " format, rewrite->name, __VA_ARGS__)

/* Give no SQL.  The reason is a clause, and the caller catches the error. */
#define ERRCODE_NO_REWRITE ERRCODE_STATEMENT_TOO_COMPLEX
#define give_up(...)                                                           \
	ereport(ERROR, errcode(ERRCODE_NO_REWRITE), errmsg(__VA_ARGS__))

/* rewrite.c */
extern char *joined(List *strings, const char *separator);
extern List *strings(List *values);
extern Relation rewrite_open(Oid relid);
extern void rewrite_statement(Rewrite *rewrite, Node *node, List *rtable);
extern void rewrite_not_null(Rewrite *rewrite, List **sql, const char *column);

/* refill.c */
extern void refill_update(Rewrite *rewrite, UpdateStmt *update, List *rtable);
extern void refill_column(Rewrite *rewrite, const char *column,
						  const char *value);
extern bool refill_type(Rewrite *rewrite, const AlterTableCmd *command,
						const char *text, List *commands);
extern Node *refill_expression(const Rewrite *rewrite, Node *raw);

#endif /* DBCOORD_PLAN_REWRITE_H */
