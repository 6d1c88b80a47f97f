/*
 * slow.h
 *	  Slow work on a table that stays in use.
 */
#ifndef DBCOORD_PACE_SLOW_H
#define DBCOORD_PACE_SLOW_H

#include "storage/lockdefs.h"

#include "base/duration.h"

extern bool slow_work_run(void (*work)(void *arg), void *arg, Instant deadline);
extern bool slow_work_is_running(void);
extern void outwait_lockers(Oid table, LOCKMODE mode, void (*if_long)(void));

#endif /* DBCOORD_PACE_SLOW_H */
