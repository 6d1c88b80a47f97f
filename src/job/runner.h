/*
 * runner.h
 *	  Doing the jobs that are due, one at a time.
 */
#ifndef DBCOORD_JOB_RUNNER_H
#define DBCOORD_JOB_RUNNER_H

#include "base/duration.h"
#include "job/store.h"

/* Says whether a job concerns the caller.  See job_leader. */
typedef bool (*JobFilter)(const Job *job, const Job *leader, void *arg);

extern bool jobs_run(JobFilter wanted, Instant deadline);
extern void job_commit(void);

#endif /* DBCOORD_JOB_RUNNER_H */
