/*
 * duty.h
 *	  What each backend is doing for a migration.
 */
#ifndef DBCOORD_DUTY_H
#define DBCOORD_DUTY_H

#include "server/shmem.h"

typedef enum Duty
{
	DUTY_WATCHED = 1, /* its transaction is a paced one */
	DUTY_CONCURRENT =
		2,			/* it runs a statement with CONCURRENTLY, under pacing */
	DUTY_JOB = 4,	/* it does a job */
	DUTY_WORKER = 8 /* it is a worker that will look for jobs */
} Duty;

extern const SharedPart duty_part;

extern void duty_set(Duty duty, bool on);
extern bool duty_has(int number, int duties);

#endif /* DBCOORD_DUTY_H */
