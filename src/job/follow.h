/*
 * follow.h
 *	  Keeping jobs true to their objects, and to their owners.
 */
#ifndef DBCOORD_JOB_FOLLOW_H
#define DBCOORD_JOB_FOLLOW_H

#include "nodes/pg_list.h"

extern void follow_enable(void);
extern bool follow_is_enabled(void);
extern void follow_disable_if_idle(void);
extern void jobs_warn_of_dump(List *names);
extern void jobs_follow(bool after_statement, bool all);

#endif /* DBCOORD_JOB_FOLLOW_H */
