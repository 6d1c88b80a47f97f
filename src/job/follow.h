/*
 * follow.h
 *	  Keeping jobs true to their objects, and to their owners.
 */
#ifndef DBCOORD_JOB_FOLLOW_H
#define DBCOORD_JOB_FOLLOW_H

extern void follow_enable(void);
extern void follow_disable_if_idle(void);
extern void jobs_follow(bool after_statement, bool all);

#endif /* DBCOORD_JOB_FOLLOW_H */
