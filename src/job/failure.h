/*
 * failure.h
 *	  A job's error, and who may read it.
 */
#ifndef DBCOORD_JOB_FAILURE_H
#define DBCOORD_JOB_FAILURE_H

#include "job/store.h"

extern bool job_is_paused(const Job *job);
extern bool job_is_readable(const Job *job);
extern void job_set_error(Job *job, const char *code, const char *message,
						  const char *detail);
extern void job_hide_error(Job *job);
extern void job_forget_error(const Job *job);
extern const char *job_read_error(const Job *job, const char **detail);
extern bool job_failure_was_told(const Job *job);
extern void job_report_failure(int level, const Job *job);

#endif /* DBCOORD_JOB_FAILURE_H */
