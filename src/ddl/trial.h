/*
 * trial.h
 *	  Running the user's statement with its scans and builds left out.
 */
#ifndef DBCOORD_DDL_TRIAL_H
#define DBCOORD_DDL_TRIAL_H

#include "plan/plan.h"
#include "plan/statement.h"

typedef struct Trial
{
	const UtilityCall *call;
	MemoryContext context; /* which outlasts a run */
	DdlPlan plan;

	/* Set by a run: */
	Made made;
	List *parents; /* the partitioned indexes that it has made */
	bool is_slow;  /* it has done work that is no step, such as a rewrite */
} Trial;

extern bool trial_run(Trial *trial);
extern void trial_note_created(Oid class, Oid object);

#endif /* DBCOORD_DDL_TRIAL_H */
