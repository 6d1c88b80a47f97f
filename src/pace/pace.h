/*
 * pace.h
 *	  DDL that does not stall live traffic while it waits for a lock.
 */
#ifndef DBCOORD_PACE_PACE_H
#define DBCOORD_PACE_PACE_H

#include "base/duration.h"
#include "server/lockmgr.h"
#include "server/transaction.h"

#define NOTICE_INTERVAL (5000 * MSEC)

extern void pace_run(TransactionWork work, void *arg, bool undoable,
					 Duration timeout);
extern bool pace_is_running(void);
extern List *still_blocking(List *blockers, const LockRef *lock);
extern bool leads_back_to_us(List *blockers);

#endif /* DBCOORD_PACE_PACE_H */
