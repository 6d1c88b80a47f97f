/*
 * guard_wait.h
 *	  How a connection waits for a migration guard.
 */
#ifndef DBCOORD_GUARD_WAIT_H
#define DBCOORD_GUARD_WAIT_H

#include "core/acquire.h"

typedef struct GuardRequest
{
	Request request; /* must be first */
	LockStep steps[2];
	FunctionCallInfo fcinfo;
	bool commits;		  /* it is the procedure */
	const char *obstacle; /* to stepping aside; set if it had to wait */
} GuardRequest;

extern Outcome guard_acquire(GuardRequest *guard);
extern bool guard_blocks_holder(GuardRequest *guard);
extern void guard_commit(void);
extern char *guard_describe(const LockName *name);

#endif /* DBCOORD_GUARD_WAIT_H */
