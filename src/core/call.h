/*
 * call.h
 *	  The one path by which every lock is taken, and the one loop that waits.
 */
#ifndef DBCOORD_CALL_H
#define DBCOORD_CALL_H

#include "utils/resowner.h"

#include "core/contention.h"
#include "core/holds.h"

typedef struct Call Call;

/*
 * Returns true if the call is done, which keeps the locks that it took.
 * Otherwise it is repeated: after a wait for its obstacle, or at once if it
 * noted none.  What it allocates lasts until the next one.
 */
typedef bool (*AttemptFunction)(Call *call);

/* What stopped the last attempt. */
typedef struct Obstacle
{
	LockRef lock; /* its mode is NoLock if there is no obstacle */
	LockName name;
	bool queue;		   /* wait in the lock's queue, or else sleep until woken */
	Duration patience; /* make the next attempt after this long at the latest */
	int permits;	   /* these two are as in a Waiter */
	bool tentative;
} Obstacle;

/* A feature embeds this as the first member of its own state. */
struct Call
{
	WaiterKind kind;
	Utf8 scope; /* where its waits are counted */
	bool session;
	Duration timeout;
	Request *requests; /* in the order to take them */
	int nrequests;

	/* Optional: */
	Policy policy;
	Line line;			 /* in which it stands whenever it waits */
	int range;			 /* in that line; 1 unless it is set */
	ResourceOwner owner; /* of its transaction locks */
	bool restarts;		 /* each attempt begins with no locks and no requests */
	bool guards_reads;	 /* the caller must see what earlier holders wrote */
	Outcome (*before_wait)(
		Call *call); /* any but OUTCOME_GRANTED ends the call */

	/* Kept by call.c: */
	int ngranted;
	TimestampTz now; /* when this attempt began */
	Obstacle obstacle;
	Request awaited; /* had from a queue, if it has a hold */
	bool contended;	 /* if so, the rest is valid */
	Instant deadline;
	Contention contention;
};

extern void check_can_lock(const char *what);
extern void call_init(Call *call, WaiterKind kind, Utf8 scope,
					  Request *requests, bool session, Duration timeout);
extern Request *call_add(Call *call, const LockName *name, LOCKTAG tag,
						 LOCKMODE mode);
extern Outcome call_run(Call *call, AttemptFunction attempt);

/* For attempts: */
extern bool call_take_next(Call *call);
extern bool call_take_all(Call *call);
extern void call_give_back(Call *call);
extern void call_blocked(Call *call, const LockName *name, LockRef lock);
extern void call_contend(Call *call);
extern void call_exclude(Call *call, Duration worked);

#endif /* DBCOORD_CALL_H */
