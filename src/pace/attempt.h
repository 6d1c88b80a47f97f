/*
 * attempt.h
 *	  One run of some DDL, with a bound on its lock waits.
 */
#ifndef DBCOORD_PACE_ATTEMPT_H
#define DBCOORD_PACE_ATTEMPT_H

#include "base/duration.h"
#include "server/lockmgr.h"
#include "server/transaction.h"

typedef struct Attempt
{
	TransactionWork work;
	void *arg;
	Duration patience; /* how long its lock waits may take together */
	Duration ceiling;  /* up to which it waits as long as it has worked */

	/* Set by running it: */
	bool done;
	bool kept;
	TimestampTz last_tick;
	Duration waited;
	Duration worked;
	LockRef awaited;	 /* the last lock that it waited for, if it waited */
	ErrorData *deadlock; /* if that is what stopped it */
} Attempt;

static inline bool
attempt_waited(const Attempt *attempt)
{
	return attempt->awaited.mode != NoLock;
}

/* How soon to look again, after looking for this long. */
static inline Duration
pace_tick(Duration elapsed)
{
	return Min(Max(elapsed / 16, 1 * MSEC), 25 * MSEC);
}

extern bool attempt_can_be_undone(bool can_be_blocked);
extern bool attempt_once(void *arg);
extern void attempt_undoably(Attempt *attempt);

#endif /* DBCOORD_PACE_ATTEMPT_H */
