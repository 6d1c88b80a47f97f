/*
 * ahead.h
 *	  Doing a statement's slow steps before it takes its locks.
 */
#ifndef DBCOORD_DDL_AHEAD_H
#define DBCOORD_DDL_AHEAD_H

#include "job/store.h"
#include "plan/plan.h"
#include "server/build.h"

/* The work that is done for one step. */
typedef struct Ahead
{
	const Step *step;
	Job *job;
	Oid index;		  /* the temporary one */
	Oid file;		  /* of the table, when that index was made */
	IndexState state; /* in which a built index may be used */
} Ahead;

extern List *ahead_begin(List *steps);
extern bool ahead_do(List *work, bool own_snapshot_is_old);
extern bool ahead_is_intact(const Ahead *ahead);
extern void ahead_apply(const Ahead *ahead, const Step *step);

#endif /* DBCOORD_DDL_AHEAD_H */
