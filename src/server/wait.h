/*
 * wait.h
 *	  Taking one lock from the server, at once or by a deadline.
 */
#ifndef DBCOORD_WAIT_H
#define DBCOORD_WAIT_H

#include "base/duration.h"
#include "base/name.h"
#include "server/lockmgr.h"

extern bool try_for_lock(LockRef *lock);
extern bool wait_for_lock(LockRef *lock, TimestampTz deadline);
extern bool wait_for_named_lock(LockRef *lock, const LockName *name,
								TimestampTz deadline);
extern void wait_briefly(Duration duration);

#endif /* DBCOORD_WAIT_H */
