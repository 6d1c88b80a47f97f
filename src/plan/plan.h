/*
 * plan.h
 *	  The slow parts of a statement, and the way to do each online.
 */
#ifndef DBCOORD_PLAN_PLAN_H
#define DBCOORD_PLAN_PLAN_H

#include "access/htup.h"
#include "nodes/parsenodes.h"

typedef enum StepKind
{
	STEP_INDEX,
	STEP_ROWS, /* all the checks and NOT NULLs of one table */
	STEP_FOREIGN_KEY
} StepKind;

typedef enum Way
{
	WAY_ON_THE_SPOT, /* as the server does it */
	WAY_AHEAD,		 /* before the statement takes its locks */
	WAY_PROVED,		 /* not at all, as the result is known */
	WAY_BEHIND		 /* after the commit */
} Way;

/* One slow part, on one table that has rows. */
typedef struct Step
{
	StepKind kind;
	Oid table;
	Oid object; /* the index or the foreign key */
	char *name;
	char *definition;
	char *signature; /* equal in two runs if the work is the same */
	Oid tablespace;	 /* of an index */
	List *conditions;
	HeapTuple foreign_key;
	Way way;
	const char *why; /* it is on the spot, as a clause */
} Step;

typedef struct DdlPlan
{
	/* From before the statement: */
	Oid table;
	List *tables;	   /* with its partitions or children */
	List *not_null;	   /* the names of columns that it may make so */
	bool only_indexes; /* it is CREATE INDEX */
	bool is_big;	   /* else the plan is only what would be done if it were */
	const char *not_ahead;	 /* why nothing may be done ahead, or NULL */
	const char *not_unready; /* likewise, why no index may be unready */

	List *steps;
} DdlPlan;

/* What a run of the statement has made. */
typedef struct Made
{
	List *indexes;
	List *constraints;
	List *
		nullable; /* for each of the plan's tables, those of "not_null" that were */
} Made;

extern List *plan_tables(const Node *node);
extern bool plan_begin(DdlPlan *plan, const Node *node, int excused);
extern void plan_skip_validation(Node *node);
extern void plan_steps(DdlPlan *plan, const Made *made);
extern const Step *plan_find(const DdlPlan *plan, Way way);
extern List *plan_dropped_indexes(const Node *node);
extern Oid plan_retirement(List *name, bool *big);

#endif /* DBCOORD_PLAN_PLAN_H */
