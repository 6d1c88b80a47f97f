/*
 * holds.h
 *	  The ledger of what this backend holds through dbcoord.
 */
#ifndef DBCOORD_HOLDS_H
#define DBCOORD_HOLDS_H

#include "state/holdlimit.h"
#include "state/policy.h"

/* One lock, in one mode, at one level, however often it is held. */
typedef struct Hold
{
	LockRef lock;
	Posting *posting;
	int64 count;  /* grants by the server */
	int64 claims; /* those asked for by name; the rest escort other holds */
	struct Claim *escorted;	 /* the session claims with escorts, newest first */
	SubTransactionId newest; /* no grant is from a later subtransaction */
	dlist_node node;		 /* in the list for its level */
	Duration log_hold;
	HoldLimit limit;
} Hold;

/* One lock of a call.  An escort is an intent or a legacy key. */
typedef struct LockStep
{
	LOCKTAG tag;
	LOCKMODE mode;
	bool escort;
	LockName name;
	Hold *hold;
} LockStep;

extern void holds_open(LockStep *step, bool session);
extern void holds_granted(Hold *hold, TimestampTz now);
extern void holds_claim(LockStep *steps, int nsteps, const Policy *policy,
						TimestampTz now);
extern void holds_abandon(LockStep *steps, int nsteps, int ngranted);

extern Hold *holds_find(const LOCKTAG *tag, LOCKMODE mode, bool session);
extern void holds_release(Hold *hold);
extern int64 holds_release_session(void);

extern void holds_doubt(void);
extern void holds_reconcile(void);
extern void holds_after_subabort(SubTransactionId aborted);
extern void holds_after_transaction(void);
extern void holds_at_exit(void);

#endif /* DBCOORD_HOLDS_H */
