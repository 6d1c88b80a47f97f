/*
 * holdlimit.h
 *	  Ending a connection that holds a lock for too long.
 */
#ifndef DBCOORD_HOLDLIMIT_H
#define DBCOORD_HOLDLIMIT_H

#include "lib/ilist.h"

#include "server/lockmgr.h"
#include "state/holdinfo.h"

/* Part of a hold.  The limit is running if info is not NULL. */
typedef struct HoldLimit
{
	dlist_node node;
	const LockRef *lock;
	const HoldInfo *info;
	Duration limit;
	Instant deadline;
} HoldLimit;

extern void holdlimit_prepare(void);
extern void holdlimit_start(HoldLimit *entry, const LockRef *lock,
							const HoldInfo *info, Duration limit);
extern void holdlimit_stop(HoldLimit *entry);
extern void holdlimit_explain(ErrorData *error);
extern void holdlimit_at_exit(void);

#endif /* DBCOORD_HOLDLIMIT_H */
