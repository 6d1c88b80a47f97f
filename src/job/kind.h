/*
 * kind.h
 *	  What differs between the kinds of job.  Each has a file in kinds/.
 */
#ifndef DBCOORD_JOB_KIND_H
#define DBCOORD_JOB_KIND_H

#include "base/duration.h"
#include "job/store.h"
#include "plan/needs.h"

/* How long a job tries for a lock that blocks traffic, before it pauses. */
#define JOB_LOCK_TIMEOUT (1000 * MSEC)

/* How far a job has come in this run. */
typedef struct Stage
{
	int number;		 /* from 0 */
	bool is_filling; /* an index that nobody else writes */
	TransactionId snapshot_limit;
} Stage;

/* The last four may be NULL. */
typedef struct JobKind
{
	const char *name;  /* in the store */
	const char *noun;  /* in coord_ddl_jobs and in messages */
	const char *phase; /* unless more is known */

	/* Set job->found.  The job's table exists, but may not be locked. */
	Finding (*find)(Job *job);

	/*
	 * Do the next stage, in a transaction of its own that has no snapshot yet.
	 * The table is locked against DDL, but not against traffic.  Returns true
	 * after the last.
	 */
	bool (*advance)(Job *job, Stage *stage);

	/* Do all that is left in this transaction, whatever that blocks. */
	void (*finish_now)(Job *job);
	bool (*is_needed)(const Job *job, const Needs *needs);

	/* Set its name, definition and extras from the object. */
	void (*describe)(Job *job);

	/* Make the object again from those, and take it away after a failure. */
	void (*restore)(Job *job);
	void (*give_up)(Job *job);

	/* Must this job stand back while that one is unfinished? */
	bool (*follows)(const Job *job, const Job *other);
} JobKind;

extern const JobKind index_job;
extern const JobKind constraint_job;
extern const JobKind retired_index_job;
extern const JobKind index_ahead_job;
extern const JobKind constraint_ahead_job;

/* kinds/index.c */
extern bool index_serves_new_queries(Oid index);
extern bool index_can_serve_all(Oid index);

/* kinds/drop.c */
extern char *job_reserved_name(const Job *job);
extern Job *index_retire(Oid index);
extern void index_withdraw(Oid id);

#endif /* DBCOORD_JOB_KIND_H */
