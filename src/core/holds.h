/*
 * holds.h
 *	  A table of what this backend holds through dbcoord.
 */
#ifndef DBCOORD_HOLDS_H
#define DBCOORD_HOLDS_H

#include "access/transam.h"

#include "state/holdlimit.h"
#include "state/policy.h"
#include "state/waiters.h"

/* One lock, in one mode, at one level, however often it is held. */
typedef struct Hold
{
	LockRef lock;
	HoldInfo *info;
	int64 count;			 /* grants by the server */
	int64 named;			 /* those asked for by name; the rest are implied */
	struct Member *bundled;	 /* the named grants in bundles, newest first */
	SubTransactionId newest; /* no grant is from a later subtransaction */
	dlist_node node;		 /* in the list for its level */
	dlist_node watched;		 /* in that list too, or else zeroed */
	Line line;				 /* to wake when it ends */
	bool is_permit;
	bool handed_on; /* its clock runs on in a transaction hold */
	uint64 command; /* in which a session hold's clock started */
	Duration log_hold;
	HoldLimit limit;
} Hold;

/* One lock that a call asks for. */
typedef struct Request
{
	LOCKTAG tag;
	LOCKMODE mode;
	bool implied;	/* an intent or a legacy key */
	bool is_permit; /* then it has a line */
	LockName name;
	Line line; /* to wake when the hold ends */
	Hold *hold;
} Request;

/* Which session locks a stock call may release. */
typedef enum Doubt
{
	DOUBT_NONE,
	DOUBT_SOME,
	DOUBT_ALL
} Doubt;

extern void holds_open(Request *request, bool session);
extern void holds_granted(Hold *hold, TimestampTz now);
extern void holds_keep(Request *requests, int nrequests, const Policy *policy,
					   TimestampTz now);
extern void holds_abandon(Request *requests, int nrequests, int ngranted);

extern Hold *holds_find(const LOCKTAG *tag, LOCKMODE mode, bool session);
extern Hold *holds_find_unlost(const LOCKTAG *tag, LOCKMODE mode);
extern Hold *holds_newest_permit(Line line, bool session);
extern const Label *holds_any_in_scope(const char *scope);
extern void holds_release(Hold *hold);
extern void holds_unlock(Hold *hold);
extern int64 holds_release_session(void);
extern void holds_note_writer(FullTransactionId writer);

extern void holds_doubt(Doubt now);
extern void holds_reconcile(void);
extern void holds_after_subabort(SubTransactionId aborted);
extern void holds_after_transaction(void);
extern void holds_at_exit(void);

#endif /* DBCOORD_HOLDS_H */
