/*
 * acquire.h
 *	  The one path by which every lock is taken.
 */
#ifndef DBCOORD_ACQUIRE_H
#define DBCOORD_ACQUIRE_H

#include "core/episode.h"
#include "core/holds.h"

struct Request;

/* Waits for one lock, which is then held only on OUTCOME_GRANTED. */
typedef Outcome (*WaitMethod)(struct Request *request, LockRef *lock,
							  TimestampTz deadline);

typedef struct Request
{
	Utf8 scope;		 /* where the call is counted */
	LockStep *steps; /* in the order to take them, at least one no escort */
	int nsteps;
	bool session;
	Duration timeout;
	Policy policy;
	WaitMethod guard_wait; /* NULL for all but the guard */

	/* Set by acquire(): */
	int ngranted;
	bool contended;
	Episode episode; /* if contended */
} Request;

extern void request_init(Request *request, Utf8 scope, LockStep *steps,
						 bool session, Duration timeout);
extern void request_add(Request *request, const LockName *name, LOCKTAG tag,
						LOCKMODE mode, bool escort);
extern Outcome acquire(Request *request);
extern void check_can_lock(const char *what);

#endif /* DBCOORD_ACQUIRE_H */
