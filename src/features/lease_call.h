/*
 * lease_call.h
 *	  Running a call on a lease as a series of attempts that never wait.
 */
#ifndef DBCOORD_LEASE_CALL_H
#define DBCOORD_LEASE_CALL_H

#include "core/episode.h"
#include "core/holds.h"
#include "utils/rel.h"

/* Locks that are in the ledger, but not yet claimed. */
typedef struct Grants
{
	LockStep steps[2];
	int nsteps;
	int ngranted;
} Grants;

typedef struct LeaseCall
{
	Oid schema;
	LOCKMODE store_mode;
	Duration timeout;

	/* For the attempt: */
	Relation store;
	LockRef obstacle; /* where to note the lock that it could not get */

	/* Private, but for the episode of a call that has failed: */
	LockName obstacle_name;
	bool awaits_owner; /* the obstacle is a live lease, and no lock */
	TimestampTz expires_at;
	uint32 rings;
	Grants taken;	/* by the attempt */
	Grants awaited; /* by the wait before it */
	bool contended;
	Episode episode;
} LeaseCall;

/*
 * Returns true if the call is done, which keeps the attempt's locks until the
 * transaction ends.  Otherwise it is repeated: when its obstacle is gone, or at
 * once if it noted none.  Its memory does not outlast it.
 */
typedef bool (*LeaseAttempt)(LeaseCall *call, void *arg);

extern Outcome lease_call_run(LeaseCall *call, LeaseAttempt attempt, void *arg);
extern bool lease_call_lock(LeaseCall *call, const char *scope, Utf8 name,
							LOCKMODE mode);
extern void lease_call_await_owner(LeaseCall *call, Utf8 name, uint32 rings,
								   TimestampTz expires_at);

#endif /* DBCOORD_LEASE_CALL_H */
