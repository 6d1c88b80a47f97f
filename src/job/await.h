/*
 * await.h
 *	  Waiting for jobs, and telling how far they are.
 */
#ifndef DBCOORD_JOB_AWAIT_H
#define DBCOORD_JOB_AWAIT_H

#include "job/runner.h"

typedef enum JobState
{
	JOB_PENDING,
	JOB_RUNNING,
	JOB_FAILED,
	JOB_PAUSED,
	JOB_STATES
} JobState;

typedef struct JobStatus
{
	JobState state;
	int pid;		   /* that is running it, or 0 */
	const char *phase; /* NULL if it has failed or is paused */
	double progress;   /* in percent of that phase, or -1 */
	List *blockers;
} JobStatus;

extern const char *const job_state_names[JOB_STATES];

extern JobStatus job_status(const Job *job, List *jobs);
extern const char *jobs_await(JobFilter wanted, void *arg);

#endif /* DBCOORD_JOB_AWAIT_H */
