/*
 * advice.h
 *	  The online way to do a statement.
 */
#ifndef DBCOORD_PLAN_ADVICE_H
#define DBCOORD_PLAN_ADVICE_H

#include "nodes/params.h"
#include "nodes/plannodes.h"

typedef struct Advice
{
	const char
		*advice;	  /* NULL if no part of the statement is known to be slow */
	List *online_sql; /* strings, each for a transaction of its own; or NIL */
} Advice;

/* A utility statement or a query that may come to need advice. */
typedef struct Subject
{
	const PlannedStmt *statement;
	const char *source; /* the whole string that it came in */
	ParamListInfo params;
	bool stock; /* advise for a server without dbcoord */

	/* Set by advice.c: */
	bool is_studied;
	const char *own_text; /* if it can be run by itself */
	Advice by_hand;
} Subject;

extern void advice_prepare(Subject *subject);
extern Advice advice_for(Subject *subject, const char *why, bool in_error);
extern const char *advice_hint(Advice advice);
extern char *advice_statement_text(const Subject *subject);

#endif /* DBCOORD_PLAN_ADVICE_H */
