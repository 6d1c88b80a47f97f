/*
 * holds.c
 *	  A table of what this backend holds through dbcoord.
 *
 * The server's lock manager is the truth, and releases locks without telling
 * us.  The table follows it: when a transaction ends, when a subtransaction
 * aborts, and when a stock unlock function or DISCARD ALL may have run.
 *
 * A call goes through holds_open and holds_granted for each request, and then
 * either holds_keep or holds_abandon for all of them.  Of these, only holds_open
 * and the start of holds_keep can raise an error.
 *
 * Transaction locks are taken and released under the resource owner of a
 * transaction or subtransaction, never a cursor's: we do not hear of its end,
 * and a cursor that fails would drop the lock while the rows written under it stay.
 *
 * A grant is named if the caller asked for that lock, and implied if it came
 * along with one that was: an intent or a legacy key.  Implied transaction locks
 * end with the transaction.  Implied session locks form a bundle with the named
 * ones of their call, and are released with the last of those.
 *
 * The next holder of an exclusive lock must see what the last one wrote.  So a
 * session lock that is unlocked before those writes commit is handed on to the
 * transaction.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "core/holds.h"
#include "server/callsite.h"
#include "state/budget.h"
#include "state/events.h"
#include "state/stats.h"
#include "state/vacancy.h"
#include "state/writers.h"

/* A named grant in a bundle. */
typedef struct Member
{
	struct Member *older;
	int64 ordinal; /* which of its hold's named grants it is */
	struct Bundle *bundle;
} Member;

/* The named and implied session grants of one call, in one allocation. */
typedef struct Bundle
{
	int live_members;
	int nimplied;
	Hold **implied;
	Member members[FLEXIBLE_ARRAY_MEMBER];
} Bundle;

/* The table maps a LockRef's tag, mode and level to its Hold. */
typedef struct Slot
{
	LockRef *lock; /* the first member of a Hold */
	char status;
} Slot;

#define SH_PREFIX holdtable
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
static holdtable_hash *table;
static dlist_head session_holds = DLIST_STATIC_INIT(session_holds);

/* In the order of their last grants, so an abort looks only at the tail. */
static dlist_head transaction_holds = DLIST_STATIC_INIT(transaction_holds);

/* The session holds whose end has effects on others, oldest first. */
static dlist_head watched_holds = DLIST_STATIC_INIT(watched_holds);

/* What this transaction may release behind our back. */
static Doubt doubt;

static uint32 transactions_ended;

/* How many locks this transaction has been handed. */
static int nhanded_on;
static bool warned_of_too_many;

/*
 * Nothing says which lock a stock call has released.  In a table beyond this
 * size we check the watched holds, and a few of the others by turns.  To miss
 * the end of one of those for a while only makes its statistics late.
 */
#define CHECK_ALL_UP_TO 1024
#define CHECK_BY_TURNS 64

static void drop_lost(void);

static bool
is_lost(const Hold *hold)
{
	return lockmgr_hold_count(&hold->lock) < hold->count;
}

Hold *
holds_find(const LOCKTAG *tag, LOCKMODE mode, bool session)
{
	LockRef key = {*tag, mode, session, NULL};
	Slot *slot = table != NULL ? holdtable_lookup(table, &key) : NULL;

	return slot != NULL ? (Hold *) slot->lock : NULL;
}

/* The same for a session hold, unless a stock call has released it. */
Hold *
holds_find_unlost(const LOCKTAG *tag, LOCKMODE mode)
{
	Hold *hold = holds_find(tag, mode, true);

	if (likely(hold == NULL || !is_lost(hold)))
		return hold;
	drop_lost();
	return holds_find(tag, mode, true);
}

/* A permit is granted once, so at session level the list has them in order. */
Hold *
holds_newest_permit(Line line, bool session)
{
	dlist_iter iter;

	dlist_reverse_foreach(iter, session ? &watched_holds : &transaction_holds)
	{
		Hold *hold = session ? dlist_container(Hold, watched, iter.cur)
							 : dlist_container(Hold, node, iter.cur);

		if (hold->is_permit && hold->line == line)
			return hold;
	}
	return NULL;
}

/* The name of one of the transaction's locks in this scope, or NULL. */
const Label *
holds_any_in_scope(const char *scope)
{
	dlist_iter iter;

	dlist_foreach(iter, &transaction_holds)
	{
		const Hold *hold = dlist_container(Hold, node, iter.cur);

		if (strcmp(hold->info->label.scope, scope) == 0)
			return &hold->info->label;
	}
	return NULL;
}

static void
create_table(void)
{
	context = AllocSetContextCreate(TopMemoryContext, "dbcoord holds",
									ALLOCSET_DEFAULT_SIZES);
	table = holdtable_create(context, 16, NULL);
}

static pg_attribute_always_inline void
open_hold(Request *request, bool session, bool within_budget)
{
	Hold *hold;
	bool found;

	if (unlikely(table == NULL))
		create_table();

	request->hold = session ? holds_find_unlost(&request->tag, request->mode)
							: holds_find(&request->tag, request->mode, false);
	if (request->hold != NULL)
		return;

	hold = MemoryContextAllocZero(context, sizeof(Hold));
	hold->lock = (LockRef){request->tag, request->mode, session, NULL};
	holdtable_insert(table, &hold->lock, &found);
	dlist_push_tail(session ? &session_holds : &transaction_holds, &hold->node);
	request->hold = hold;

	budget_adjust((int) table->members);
	if (within_budget)
		budget_check();
	hold->info =
		holdinfo_add(&request->tag, request->mode, session, &request->name);
}

/* Set request->hold, before the lock is requested. */
void
holds_open(Request *request, bool session)
{
	open_hold(request, session, true);
}

static void
publish(const Hold *hold, TimestampTz since)
{
	holdinfo_update(hold->info, hold->count, hold->named > 0, since);
}

void
holds_granted(Hold *hold, TimestampTz now)
{
	hold->count++;
	publish(hold, hold->count == 1 ? now : hold->info->since);

	if (!hold->lock.session)
	{
		hold->newest = GetCurrentSubTransactionId();
		dlist_move_tail(&transaction_holds, &hold->node);
	}
}

/* NULL if nothing is implied. */
static Bundle *
gather_bundle(const Request *requests, int nrequests)
{
	int nimplied = 0;
	Size size;
	Bundle *bundle;

	for (int i = 0; i < nrequests; i++)
		nimplied += requests[i].implied;
	if (nimplied == 0)
		return NULL;

	size = offsetof(Bundle, members) + (nrequests - nimplied) * sizeof(Member);
	bundle = MemoryContextAlloc(context, size + nimplied * sizeof(Hold *));
	bundle->live_members = 0;
	bundle->nimplied = 0;
	bundle->implied = (Hold **) ((char *) bundle + size);
	for (int i = 0; i < nrequests; i++)
	{
		if (requests[i].implied)
			bundle->implied[bundle->nimplied++] = requests[i].hold;
	}
	return bundle;
}

/* Within a transaction, this changes only after a command that wrote. */
static uint64
current_command(void)
{
	return (uint64) transactions_ended << 32 | GetCurrentCommandId(false);
}

/* A hold's time runs from its first named grant to the release of its last. */
static void
start_clock(Hold *hold, const LockName *name, const Policy *policy,
			TimestampTz now)
{
	if (hold->count > 1) /* it may first have been a legacy key */
		holdinfo_rename(hold->info, name);
	publish(hold, now);

	if (hold->lock.session)
		hold->command = current_command();
	hold->handed_on = false;
	hold->log_hold = policy->log_hold;
	if (policy->max_hold != FOREVER)
		holdlimit_start(&hold->limit, &hold->lock, hold->info,
						policy->max_hold);
}

/*
 * This can run after the commit record, where an error is a PANIC.  So it does
 * not go to the client, whose encoding may have no way to write the name.
 */
static pg_noinline void
log_long_hold(const HoldInfo *info, Duration held)
{
	/* ereport would serve a pending cancel, with the table half changed. */
	HOLD_INTERRUPTS();
	events_record(EVENT_LONG_HOLD, &info->label, info->role, held, NIL);
	ereport(LOG_SERVER_ONLY,
			errmsg("lock %s was held for %s", label_quoted(&info->label),
				   duration_text(held)),
			errhidestmt(true), errhidecontext(true));
	RESUME_INTERRUPTS();
}

static void
stop_clock(Hold *hold, TimestampTz now)
{
	Duration held = duration_between(hold->info->since, now);

	if (hold->limit.info != NULL)
		holdlimit_stop(&hold->limit);
	if (hold->handed_on)
		return;
	stats_count_hold(utf8_from_cstring(hold->info->label.scope), held);
	if (likely(held <= hold->log_hold))
		return;
	if (hold->log_hold == LOG_EVERY_HOLD)
		events_record(EVENT_GUARD_ENDED, &hold->info->label, hold->info->role,
					  held, NIL);
	else
		log_long_hold(hold->info, held);
}

static inline void
adopt_line(const Request *request)
{
	if (request->line == NO_LINE)
		return;
	request->hold->line = request->line;
	request->hold->is_permit = request->is_permit;
}

/* All requests have been granted: make them the caller's. */
void
holds_keep(Request *requests, int nrequests, const Policy *policy,
		   TimestampTz now)
{
	Bundle *bundle = NULL;

	if (policy->max_hold != FOREVER)
		holdlimit_prepare();
	if (requests[0].hold->lock.session)
		bundle = gather_bundle(requests, nrequests);

	for (int i = 0; i < nrequests; i++)
	{
		Hold *hold = requests[i].hold;

		adopt_line(&requests[i]);
		if (requests[i].implied)
			continue;
		if (++hold->named == 1)
			start_clock(hold, &requests[i].name, policy, now);
		if (bundle != NULL)
		{
			Member *member = &bundle->members[bundle->live_members++];

			*member = (Member){hold->bundled, hold->named, bundle};
			hold->bundled = member;
		}
		if (hold->lock.session && hold->watched.next == NULL &&
			(bundle != NULL || hold->line != NO_LINE ||
			 policy->max_hold != FOREVER))
			dlist_push_tail(&watched_holds, &hold->watched);
	}
}

static void
close_hold(Hold *hold)
{
	if (hold->info != NULL)
		holdinfo_remove(hold->info);
	if (unlikely(hold->line != NO_LINE))
	{
		if (hold->is_permit)
			vacancy_note_free(hold->line, permit_number(&hold->lock.tag));
		line_wake(hold->line);
	}
	if (hold->watched.next != NULL)
		dlist_delete(&hold->watched);
	dlist_delete(&hold->node);
	holdtable_delete(table, &hold->lock);
	budget_adjust((int) table->members);
	pfree(hold);
}

/* Lower a hold's counts to what is left of it.  This may free it. */
static void
reduce(Hold *hold, int64 count, int64 named, TimestampTz now)
{
	if (hold->named > 0 && named == 0)
		stop_clock(hold, now);
	hold->count = count;
	hold->named = named;
	if (count == 0)
		close_hold(hold);
	else
		publish(hold, hold->info->since);
}

/* Give one grant back, unless a stock unlock call has done so. */
static void
ungrant(const Hold *hold)
{
	if (lockmgr_hold_count(&hold->lock) >= hold->count)
		LockRelease(&hold->lock.tag, hold->lock.mode, hold->lock.session);
}

static void
release_unnamed(Hold *hold)
{
	ungrant(hold);
	reduce(hold, hold->count - 1, hold->named, 0);
}

/* The call has failed: give back what was granted, and close the next request. */
void
holds_abandon(Request *requests, int nrequests, int ngranted)
{
	if (ngranted < nrequests && requests[ngranted].hold != NULL &&
		requests[ngranted].hold->count == 0)
		close_hold(requests[ngranted].hold);
	for (int i = ngranted - 1; i >= 0; i--)
	{
		/* However briefly it was held, a waiter may have found it taken. */
		adopt_line(&requests[i]);
		release_unnamed(requests[i].hold);
	}
}

/* Release a hold's newest named grant, with what it implied.  This may free them all. */
void
holds_release(Hold *hold)
{
	Bundle *bundle = NULL;

	Assert(hold->named > 0);
	if (hold->bundled != NULL && hold->bundled->ordinal == hold->named)
	{
		bundle = hold->bundled->bundle;
		hold->bundled = hold->bundled->older;
	}

	ungrant(hold);
	reduce(hold, hold->count - 1, hold->named - 1, GetCurrentTimestamp());

	if (bundle != NULL && --bundle->live_members == 0)
	{
		for (int i = bundle->nimplied - 1; i >= 0; i--)
			release_unnamed(bundle->implied[i]);
		pfree(bundle);
	}
}

/*
 * Release named session grants for as long as a test says so, and count them.  A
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

		if (hold->named > 0 && wanted(hold))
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
	return !scope_is_reserved(utf8_from_cstring(hold->info->label.scope));
}

static bool
is_any(const Hold *hold)
{
	return true;
}

/* Take a session hold's lock for the whole transaction too, past any savepoint. */
static Hold *
copy_to_transaction(const Hold *hold)
{
	const Label *label = &hold->info->label;
	Request request = {hold->lock.tag, hold->lock.mode,
					   .name = {utf8_from_cstring(label->scope),
								utf8_from_cstring(label->id)},
					   .line = hold->line};
	ResourceOwner owner = CurrentResourceOwner;

	open_hold(&request, false, false);
	nhanded_on += request.hold->count == 0;
	CurrentResourceOwner = TopTransactionResourceOwner;
	(void) lockmgr_try(&request.hold->lock);
	CurrentResourceOwner = owner;
	holds_granted(request.hold, hold->info->since);
	adopt_line(&request);
	return request.hold;
}

static bool
wrote_under(const Hold *hold)
{
	if (!TransactionIdIsValid(GetTopTransactionIdIfAny()) || IsInParallelMode())
		return false;
	CommandCounterIncrement(); /* the calling statement may have written */
	return hold->command != current_command() ||
		   callsite_any_query(query_writes);
}

/* Call before a user releases the last of a session hold's named grants. */
static void
hand_on_if_written(Hold *hold)
{
	Hold *heir;

	if (hold->lock.mode != MODE_EXCLUSIVE || hold->is_permit ||
		!wrote_under(hold))
		return;

	if (nhanded_on >= max_locks_per_xact && is_users(hold) &&
		holds_find(&hold->lock.tag, MODE_EXCLUSIVE, false) == NULL)
	{
		if (!warned_of_too_many)
			ereport(
				WARNING, errcode(ERRCODE_WARNING),
				errmsg(
					"further locks are released before this transaction commits"),
				errdetail(
					"It already keeps %d that it has unlocked. The next holders of any more may miss its writes.",
					nhanded_on),
				errhint(
					"Commit before you unlock, or raise max_locks_per_transaction."));
		warned_of_too_many = true;
		return;
	}

	for (const Member *member = hold->bundled; member != NULL;
		 member = member->older)
	{
		for (int i = 0; i < member->bundle->nimplied; i++)
			(void) copy_to_transaction(member->bundle->implied[i]);
	}
	heir = copy_to_transaction(hold);
	if (heir->named > 0)
		return;

	heir->named = 1;
	heir->log_hold = hold->log_hold;
	publish(heir, hold->info->since);
	hold->handed_on = true;
	if (hold->limit.info != NULL)
	{
		holdlimit_start(&heir->limit, &heir->lock, heir->info,
						time_until(hold->limit.deadline));
		heir->limit.limit = hold->limit.limit;
	}
}

/* holds_release at a user's request. */
void
holds_unlock(Hold *hold)
{
	if (hold->named == 1)
		hand_on_if_written(hold);
	holds_release(hold);
}

/* The same for all named session grants but the guards, which it counts. */
int64
holds_release_session(void)
{
	dlist_iter iter;

	drop_lost();
	dlist_foreach(iter, &session_holds)
	{
		Hold *hold = dlist_container(Hold, node, iter.cur);

		if (hold->named > 0 && is_users(hold))
			hand_on_if_written(hold);
	}
	return release_while(is_users);
}

static void
note_writer(dlist_head *holds, FullTransactionId writer)
{
	dlist_iter iter;

	dlist_foreach(iter, holds)
	{
		const Hold *hold = dlist_container(Hold, node, iter.cur);

		writers_note(&hold->lock.tag, hold->lock.mode, writer);
	}
}

/* This transaction has written, and is about to commit or prepare. */
void
holds_note_writer(FullTransactionId writer)
{
	note_writer(&transaction_holds, writer);
	note_writer(&session_holds, writer);
}

/* Note that something in this transaction can release session locks. */
void
holds_doubt(Doubt now)
{
	doubt = Max(doubt, now);
}

/* A guard's legacy key is exclusive, so a stock call can release it alone. */
static void
drop_lost_implied(Bundle *bundle)
{
	for (int i = bundle->nimplied - 1; i >= 0; i--)
	{
		Hold *implied = bundle->implied[i];

		if (is_lost(implied))
		{
			bundle->implied[i] = bundle->implied[--bundle->nimplied];
			release_unnamed(implied);
		}
	}
}

/* Drop session grants that were released for us, and free what they implied. */
static void
drop_lost(void)
{
	dlist_iter iter;

	release_while(is_lost);

	/* A named hold is not lost now, so the current one is not freed. */
	dlist_reverse_foreach(iter, &session_holds)
	{
		Member *newest = dlist_container(Hold, node, iter.cur)->bundled;

		if (newest != NULL)
			drop_lost_implied(newest->bundle);
	}
}

static bool
some_seem_lost(void)
{
	dlist_iter iter;

	dlist_foreach(iter, &watched_holds)
	{
		const Hold *hold = dlist_container(Hold, watched, iter.cur);
		const Bundle *bundle =
			hold->bundled != NULL ? hold->bundled->bundle : NULL;

		if (is_lost(hold) || (bundle != NULL && bundle->nimplied > 0 &&
							  is_lost(bundle->implied[0])))
			return true;
	}
	for (int i = 0; i < CHECK_BY_TURNS && !dlist_is_empty(&session_holds); i++)
	{
		if (is_lost(dlist_head_element(Hold, node, &session_holds)))
			return true;
		dlist_move_tail(&session_holds, dlist_head_node(&session_holds));
	}
	return false;
}

/* Catch up with what may have been released behind our back. */
void
holds_reconcile(void)
{
	if (unlikely(doubt != DOUBT_NONE) && table != NULL &&
		(doubt == DOUBT_ALL || table->members <= CHECK_ALL_UP_TO ||
		 some_seem_lost()))
		drop_lost();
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
		reduce(hold, left, Min(hold->named, left), GetCurrentTimestamp());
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
	if (first)
		doubt = DOUBT_ALL;
	holds_reconcile();
	first = false;
	transactions_ended++;
	nhanded_on = 0;
	warned_of_too_many = false;
	doubt = DOUBT_NONE;
}

/* Unnamed holds are left if the backend was terminated during a call. */
void
holds_at_exit(void)
{
	holds_after_transaction();
	release_while(is_any);
	while (!dlist_is_empty(&session_holds))
		close_hold(dlist_head_element(Hold, node, &session_holds));
}
