/*
 * episode.h
 *	  The bookkeeping of one call that could not go ahead at once.
 */
#ifndef DBCOORD_EPISODE_H
#define DBCOORD_EPISODE_H

#include "nodes/pg_list.h"

#include "server/lockmgr.h"
#include "state/events.h"
#include "state/stats.h"
#include "state/waiters.h"

typedef struct Episode
{
	Waiter waiter;		 /* what stands in the call's way now */
	TimestampTz started; /* of the call */
	bool waited;
	Admission admission;

	/* Set at the end: */
	Duration duration;
	List *blockers; /* if it failed */
} Episode;

extern void episode_begin(Episode *episode, WaiterKind kind, Utf8 scope,
						  TimestampTz started);
extern void episode_blocked(Episode *episode, const LockRef *lock,
							const LockName *name);
extern bool episode_wait(Episode *episode, int max_waiters);
extern void episode_attempt(const Episode *episode);
extern void episode_exclude(Episode *episode, Duration worked);
extern void episode_note(Episode *episode, EventKind kind, List *blockers);
extern void episode_end(Episode *episode, Outcome outcome);
extern void episode_catch(Episode *episode);
extern void episode_at_exit(void);

#endif /* DBCOORD_EPISODE_H */
