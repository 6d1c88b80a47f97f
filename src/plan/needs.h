/*
 * needs.h
 *	  What a statement needs finished, because it could tell the difference.
 */
#ifndef DBCOORD_PLAN_NEEDS_H
#define DBCOORD_PLAN_NEEDS_H

#include "plan/statement.h"

typedef enum Need
{
	NEED_BUILT = 1 << 0,	  /* indexes */
	NEED_STATISTICS = 1 << 1, /* those on expressions, which have their own */
	NEED_HISTORY = 1 << 2,	  /* indexes with the rows that old snapshots see */
	NEED_VALIDATED = 1 << 3,  /* constraints */
	NEED_GONE = 1 << 4,		  /* dropped indexes */
	NEED_NO_REFUSAL = 1 << 5, /* those of them that could refuse a row */
	NEED_NO_USERS = 1 << 6 /* those that use a function, a type or the like */
} Need;

typedef struct Needs
{
	int needs;	   /* a set of Need */
	List *tables;  /* their OIDs; NIL for all */
	List *columns; /* if only indexes on the columns of these names matter */
} Needs;

extern Needs needs_of_statement(const Node *node, const Statement *statement);
extern List *needs_of_query(Query *query);
extern bool needs_cover_table(const Needs *needs, Oid table);
extern bool needs_cover_index(const Needs *needs, Oid index);

#endif /* DBCOORD_PLAN_NEEDS_H */
