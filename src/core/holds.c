/*
 * holds.c
 *	  The ledger of what this backend holds through dbcoord.
 *
 * The server's lock manager is the truth, and releases locks without telling
 * us.  The ledger follows it: when a transaction ends, when a subtransaction
 * aborts, and when a stock unlock function or DISCARD ALL may have run.
 *
 * A call goes through holds_open and holds_granted for each step, and then
 * either holds_claim or holds_abandon for all of them.  Only holds_open and the
 * start of holds_claim can raise an error.
 *
 * Transaction locks are taken and released under the resource owner of a
 * transaction or subtransaction, never a cursor's: we do not hear of its end.
 *
 * An escort of a transaction lock ends with the transaction.  An escort of a
 * session lock is released with the last claim of the call that took it.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "core/holds.h"
#include "state/budget.h"
#include "state/events.h"
#include "state/stats.h"

/* A session claim that has escorts. */
typedef struct Claim
{
	struct Claim *older;
	int64 ordinal; /* which of its hold's claims it is */
	struct Party *party;
} Claim;

/* The claims and escorts of one call, in one allocation. */
typedef struct Party
{
	int live_claims;
	int nescorts;
	Hold **escorts;
	Claim claims[FLEXIBLE_ARRAY_MEMBER];
} Party;

/* The table maps a LockRef's tag, mode and level to its Hold. */
typedef struct Slot
{
	LockRef *lock; /* the first member of a Hold */
	char status;
} Slot;

#define SH_PREFIX ledger
#define SH_ELEMENT_TYPE Slot
#define SH_KEY_TYPE LockRef *
#define SH_KEY lock
#define SH_HASH_KEY(table, key)                                                \
	murmurhash32((key)->tag.locktag_field2 ^ (key)->tag.locktag_field3)
#define SH_EQUAL(table, a, b)                                                  \
	(tag_equal(&(a)->tag, &(b)->tag) && (a)->mode == (b)->mode &&              \
	 (a)->session == (b)->session)
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "common/hashfn.h"
#include "lib/simplehash.h"

static MemoryContext context;
static ledger_hash *ledger;
static dlist_head session_holds = DLIST_STATIC_INIT(session_holds);

/* In the order of their last grants, so an abort looks only at the tail. */
static dlist_head transaction_holds = DLIST_STATIC_INIT(transaction_holds);

/* May this transaction release session locks behind our back? */
static bool in_doubt;

static bool
is_lost(const Hold *hold)
{
	return lockmgr_hold_count(&hold->lock) < hold->count;
}

Hold *
holds_find(const LOCKTAG *tag, LOCKMODE mode, bool session)
{
	LockRef key = {*tag, mode, session, NULL};
	Slot *slot = ledger != NULL ? ledger_lookup(ledger, &key) : NULL;

	return slot != NULL ? (Hold *) slot->lock : NULL;
}

static void
create_ledger(void)
{
	context = AllocSetContextCreate(TopMemoryContext, "dbcoord holds",
									ALLOCSET_DEFAULT_SIZES);
	ledger = ledger_create(context, 16, NULL);
}

/* Set step->hold, before the lock is requested. */
void
holds_open(LockStep *step, bool session)
{
	Hold *hold;
	bool found;

	if (unlikely(ledger == NULL))
		create_ledger();

	step->hold = holds_find(&step->tag, step->mode, session);
	if (step->hold != NULL && session && unlikely(is_lost(step->hold)))
	{
		holds_doubt();
		holds_reconcile();
		step->hold = holds_find(&step->tag, step->mode, session);
	}
	if (step->hold != NULL)
		return;

	hold = MemoryContextAllocZero(context, sizeof(Hold));
	hold->lock = (LockRef){step->tag, step->mode, session, NULL};
	ledger_insert(ledger, &hold->lock, &found);
	dlist_push_tail(session ? &session_holds : &transaction_holds, &hold->node);
	step->hold = hold;

	budget_adjust((int) ledger->members);
	budget_check();
	hold->posting = board_post(&step->tag, step->mode, session, &step->name);
}

static void
publish(const Hold *hold, TimestampTz since)
{
	board_update(hold->posting, hold->count, hold->claims > 0, since);
}

void
holds_granted(Hold *hold, TimestampTz now)
{
	hold->count++;
	publish(hold, hold->count == 1 ? now : hold->posting->since);

	if (!hold->lock.session)
	{
		hold->newest = GetCurrentSubTransactionId();
		dlist_move_tail(&transaction_holds, &hold->node);
	}
}

/* NULL if the call has no escorts. */
static Party *
gather_party(const LockStep *steps, int nsteps)
{
	int nescorts = 0;
	Size size;
	Party *party;

	for (int i = 0; i < nsteps; i++)
		nescorts += steps[i].escort;
	if (nescorts == 0)
		return NULL;

	size = offsetof(Party, claims) + (nsteps - nescorts) * sizeof(Claim);
	party = MemoryContextAlloc(context, size + nescorts * sizeof(Hold *));
	party->live_claims = 0;
	party->nescorts = 0;
	party->escorts = (Hold **) ((char *) party + size);
	for (int i = 0; i < nsteps; i++)
	{
		if (steps[i].escort)
			party->escorts[party->nescorts++] = steps[i].hold;
	}
	return party;
}

/* A hold's time runs from its first claim to the release of its last. */
static void
start_clock(Hold *hold, const LockName *name, const Policy *policy,
			TimestampTz now)
{
	if (hold->count > 1) /* it was first taken as a legacy key */
		board_rename(hold->posting, name);
	publish(hold, now);

	hold->log_hold = policy->log_hold;
	if (policy->max_hold != FOREVER)
		holdlimit_watch(&hold->limit, &hold->lock, hold->posting,
						policy->max_hold);
}

/*
 * This can run after the commit record, where an error is a PANIC.  So it does
 * not go to the client, whose encoding may have no way to write the name.
 */
static pg_noinline void
log_long_hold(const Posting *posting, Duration held)
{
	/* ereport would serve a pending cancel, with the ledger half changed. */
	HOLD_INTERRUPTS();
	events_record(EVENT_LONG_HOLD, &posting->label, posting->role, held, NIL);
	ereport(LOG_SERVER_ONLY,
			errmsg("lock %s was held for %s", label_quoted(&posting->label),
				   duration_text(held)),
			errhidestmt(true), errhidecontext(true));
	RESUME_INTERRUPTS();
}

static void
stop_clock(Hold *hold, TimestampTz now)
{
	Duration held = duration_between(hold->posting->since, now);

	if (hold->limit.posting != NULL)
		holdlimit_unwatch(&hold->limit);
	stats_count_hold(utf8_from_cstring(hold->posting->label.scope), held);
	if (held > hold->log_hold)
		log_long_hold(hold->posting, held);
}

/* All steps have been granted: make them the caller's. */
void
holds_claim(LockStep *steps, int nsteps, const Policy *policy, TimestampTz now)
{
	Party *party = NULL;

	if (policy->max_hold != FOREVER)
		holdlimit_prepare();
	if (steps[0].hold->lock.session)
		party = gather_party(steps, nsteps);

	for (int i = 0; i < nsteps; i++)
	{
		Hold *hold = steps[i].hold;

		if (steps[i].escort)
			continue;
		if (++hold->claims == 1)
			start_clock(hold, &steps[i].name, policy, now);
		if (party != NULL)
		{
			Claim *claim = &party->claims[party->live_claims++];

			*claim = (Claim){hold->escorted, hold->claims, party};
			hold->escorted = claim;
		}
	}
}

static void
close_hold(Hold *hold)
{
	if (hold->posting != NULL)
		board_retract(hold->posting);
	dlist_delete(&hold->node);
	ledger_delete(ledger, &hold->lock);
	budget_adjust((int) ledger->members);
	pfree(hold);
}

/* Lower a hold's counts to what is left of it.  This may free it. */
static void
reduce(Hold *hold, int64 count, int64 claims, TimestampTz now)
{
	if (hold->claims > 0 && claims == 0)
		stop_clock(hold, now);
	hold->count = count;
	hold->claims = claims;
	if (count == 0)
		close_hold(hold);
	else
		publish(hold, hold->posting->since);
}

/* Give one grant back, unless a stock unlock call has done so. */
static void
ungrant(const Hold *hold)
{
	if (lockmgr_hold_count(&hold->lock) >= hold->count)
		LockRelease(&hold->lock.tag, hold->lock.mode, hold->lock.session);
}

static void
release_unclaimed(Hold *hold)
{
	ungrant(hold);
	reduce(hold, hold->count - 1, hold->claims, 0);
}

/* The call has failed: give back its granted steps, and close the next. */
void
holds_abandon(LockStep *steps, int nsteps, int ngranted)
{
	if (ngranted < nsteps && steps[ngranted].hold != NULL &&
		steps[ngranted].hold->count == 0)
		close_hold(steps[ngranted].hold);
	for (int i = ngranted - 1; i >= 0; i--)
		release_unclaimed(steps[i].hold);
}

/* Release a hold's newest claim, with its escorts.  This may free them all. */
void
holds_release(Hold *hold)
{
	Party *party = NULL;

	Assert(hold->claims > 0);
	if (hold->escorted != NULL && hold->escorted->ordinal == hold->claims)
	{
		party = hold->escorted->party;
		hold->escorted = hold->escorted->older;
	}

	ungrant(hold);
	reduce(hold, hold->count - 1, hold->claims - 1, GetCurrentTimestamp());

	if (party != NULL && --party->live_claims == 0)
	{
		for (int i = party->nescorts - 1; i >= 0; i--)
			release_unclaimed(party->escorts[i]);
		pfree(party);
	}
}

/*
 * Release session claims for as long as a test says so, and count them.  A
 * release can free other holds, so no iterator would survive it: we move the
 * holds that are done with to another list instead.
 */
static int64
release_while(bool (*wanted)(const Hold *hold))
{
	static dlist_head kept = DLIST_STATIC_INIT(kept);
	int64 released = 0;

	while (!dlist_is_empty(&session_holds))
	{
		Hold *hold = dlist_tail_element(Hold, node, &session_holds);

		if (hold->claims > 0 && wanted(hold))
		{
			holds_release(hold);
			released++;
		}
		else
			dlist_move_head(&kept, &hold->node);
	}
	while (!dlist_is_empty(&kept))
		dlist_move_tail(&session_holds, dlist_head_node(&kept));
	return released;
}

static bool
is_users(const Hold *hold)
{
	return !scope_is_reserved(utf8_from_cstring(hold->posting->label.scope));
}

static bool
is_any(const Hold *hold)
{
	return true;
}

/* Release all session claims but the guards, and count them. */
int64
holds_release_session(void)
{
	return release_while(is_users);
}

/* Note that something in this transaction can release session locks. */
void
holds_doubt(void)
{
	in_doubt = true;
}

/* A guard's legacy key is exclusive, so a stock call can release it alone. */
static void
drop_lost_escorts(Party *party)
{
	for (int i = party->nescorts - 1; i >= 0; i--)
	{
		Hold *escort = party->escorts[i];

		if (is_lost(escort))
		{
			party->escorts[i] = party->escorts[--party->nescorts];
			release_unclaimed(escort);
		}
	}
}

/* Drop session claims that were released for us, and free their escorts. */
void
holds_reconcile(void)
{
	dlist_iter iter;

	if (likely(!in_doubt))
		return;

	release_while(is_lost);

	/* A hold with claims is not lost now, so the current one is not freed. */
	dlist_reverse_foreach(iter, &session_holds)
	{
		Claim *newest = dlist_container(Hold, node, iter.cur)->escorted;

		if (newest != NULL)
			drop_lost_escorts(newest->party);
	}
}

/*
 * The server has released a subtransaction's locks.  Subtransaction ids rise,
 * so the holds granted since it began are the tail with an id of at least its.
 */
void
holds_after_subabort(SubTransactionId aborted)
{
	dlist_node *node = transaction_holds.head.prev;

	while (node != &transaction_holds.head)
	{
		Hold *hold = dlist_container(Hold, node, node);
		int64 left;

		if (hold->newest < aborted)
			break;
		node = node->prev;
		hold->newest = Min(hold->newest, aborted - 1);
		left = Min(lockmgr_hold_count(&hold->lock), hold->count);
		reduce(hold, left, Min(hold->claims, left), GetCurrentTimestamp());
	}
	holds_reconcile();
}

/* The server has released the transaction's locks, or prepared them. */
void
holds_after_transaction(void)
{
	/* Loaded in mid-statement, we may have missed a stock unlock call. */
	static bool first = true;

	if (!dlist_is_empty(&transaction_holds))
	{
		TimestampTz now = GetCurrentTimestamp();

		while (!dlist_is_empty(&transaction_holds))
			reduce(dlist_tail_element(Hold, node, &transaction_holds), 0, 0,
				   now);
	}
	in_doubt |= first;
	holds_reconcile();
	first = in_doubt = false;
}

/* Unclaimed holds are left if the backend was terminated during a call. */
void
holds_at_exit(void)
{
	holds_after_transaction();
	release_while(is_any);
	while (!dlist_is_empty(&session_holds))
		close_hold(dlist_head_element(Hold, node, &session_holds));
}
