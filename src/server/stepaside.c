/*
 * stepaside.c
 *	  Waiting without holding up a concurrent index build.
 *
 * A function runs under its statement's snapshot.  CREATE INDEX CONCURRENTLY
 * waits for every older snapshot, so if the guard's holder builds an index
 * while others wait in SELECT coord_migrate_guard(), they deadlock.
 *
 * A waiter steps aside in two moves.  PROC_IN_SAFE_IC makes builds that have
 * not yet looked leave it out.  Giving up the lock on its virtual transaction
 * id frees builds that have, since that lock is what they wait for.
 *
 * Why this is sound.  A build waits for two things: for older snapshots, which
 * could use the new index and miss rows that only they can see; and for holders
 * of locks on its table, which could write without knowing of the index.  We
 * step aside only if neither applies to us:
 *
 * - Nothing will read with our snapshot again.  The statement is the call and
 *	 nothing else, no cursor is open, no snapshot is exported, and under READ
 *	 COMMITTED the next statement takes a new snapshot.  Our xmin stays, so
 *	 vacuum is not misled.
 * - We have written nothing and have locked no table that could be indexed
 *	 concurrently.  A table that we lock later is locked after the build's
 *	 invalidations, as in a new transaction.
 *
 * Outside these conditions, stepping aside gives wrong query results.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "storage/proc.h"
#include "utils/guc.h"
#include "utils/portal.h"
#include "utils/snapmgr.h"

#include "server/callsite.h"
#include "server/lockmgr.h"
#include "server/stepaside.h"

/* Drivers read the catalogs unasked, and those are never built concurrently. */
static bool
is_harmless(const HeldLock *lock)
{
	return lock->tag.locktag_type == LOCKTAG_ADVISORY ||
		   (lock->tag.locktag_type == LOCKTAG_RELATION &&
			lock->tag.locktag_field2 < FirstNormalObjectId &&
			lock->modes == LOCKBIT_ON(AccessShareLock));
}

static bool
holds_other_locks(void)
{
	ListCell *cell;

	foreach(cell, lockmgr_my_locks())
	{
		if (!is_harmless(lfirst(cell)))
			return true;
	}
	return false;
}

/* Before 14.4 it also hid our xmin from vacuum.  Ask the running server. */
static bool
flag_is_safe(void)
{
	return atoi(GetConfigOption("server_version_num", false, false)) >= 140004;
}

/* Why this call must not step aside, as a clause; NULL if it may. */
const char *
stepaside_why_not(FunctionCallInfo fcinfo)
{
	if (!flag_is_safe())
		return "the server is older than 14.4";
	if (IsolationUsesXactSnapshot())
		return "its transaction keeps one snapshot throughout";
	if (TransactionIdIsValid(GetTopTransactionIdIfAny()))
		return "its transaction has written";
	if (!ThereAreNoReadyPortals())
		return "it has an open cursor";
	if (XactHasExportedSnapshots())
		return "its transaction has exported a snapshot";
	if (holds_other_locks())
		return "its transaction has locked a table or another object";
	if (!callsite_is_bare(fcinfo))
		return "the call is part of a larger statement";
	return NULL;
}

static void
set_status_flags(uint8 flags)
{
	LWLockAcquire(ProcArrayLock, LW_EXCLUSIVE);
	MyProc->statusFlags = flags;
	ProcGlobal->statusFlags[MyProc->pgxactoff] = flags;
	LWLockRelease(ProcArrayLock);
}

/*
 * For a phase of our own build of an index on plain columns, which reads no other
 * table.  This lasts for the transaction, as in CREATE INDEX CONCURRENTLY.
 */
void
stepaside_for_build(void)
{
	if (flag_is_safe())
		set_status_flags(MyProc->statusFlags | PROC_IN_SAFE_IC);
}

/* Must be paired with stepaside_end, also when an ERROR is thrown. */
void
stepaside_begin(void)
{
	set_status_flags(MyProc->statusFlags | PROC_IN_SAFE_IC);
	VirtualXactLockTableCleanup();
}

void
stepaside_end(void)
{
	VirtualTransactionId vxid;

	GET_VXID_FROM_PGPROC(vxid, *MyProc);
	VirtualXactLockTableInsert(vxid);
	set_status_flags(MyProc->statusFlags & ~PROC_IN_SAFE_IC);
}
