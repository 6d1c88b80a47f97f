/*
 * contention.h
 *	  The bookkeeping of one call that could not go ahead at once.
 */
#ifndef DBCOORD_CONTENTION_H
#define DBCOORD_CONTENTION_H

#include "nodes/pg_list.h"

#include "server/lockmgr.h"
#include "state/events.h"
#include "state/stats.h"
#include "state/waiters.h"

typedef struct Contention
{
	Waiter waiter;		 /* what stands in the call's way now */
	TimestampTz started; /* of the call */
	bool waited;
	Admission admission;

	/* Set at the end: */
	Duration duration;
	List *blockers; /* if it failed */
} Contention;

extern void contention_begin(Contention *contention, WaiterKind kind,
							 Utf8 scope, TimestampTz started);
extern void contention_blocked(Contention *contention, const LockRef *lock,
							   const LockName *name);
extern bool contention_wait(Contention *contention, int max_waiters);
extern void contention_attempt(const Contention *contention);
extern void contention_exclude(Contention *contention, Duration worked);
extern void contention_note(Contention *contention, EventKind kind,
							List *blockers);
extern void contention_end(Contention *contention, Outcome outcome);
extern void contention_catch(Contention *contention);
extern void contention_at_exit(void);

#endif /* DBCOORD_CONTENTION_H */
