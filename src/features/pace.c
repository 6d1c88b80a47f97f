/*
 * pace.c
 *	  DDL that does not stall live traffic while it waits for a lock.
 *
 * A request in a table's lock queue holds up all that come after it.  So a
 * statement queues only briefly, is rolled back, and stays out of the queue
 * until the transactions that blocked it have ended.  How long those took tells
 * how patient the next attempt must be to get past transactions like them.
 *
 * A transaction that already blocks others cannot step back.  Its statements
 * get one attempt each, queries included, and share one allowance.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "base/compat.h"
#include "base/config.h"
#include "core/report.h"
#include "features/pace.h"
#include "features/pace_attempt.h"
#include "features/pace_index.h"
#include "features/pace_xact.h"
#include "server/wait.h"
#include "state/waitgraph.h"

#define FIRST_PATIENCE (20 * MSEC)
#define NOTICE_INTERVAL (5000 * MSEC)

/* Between attempts that are made only for the deadlock check's sake. */
#define NUDGE_INTERVAL (200 * MSEC)

/*
 * To redo real work, such as a rewrite, stalls the table anew.  That is done
 * once, and then only while little has been thrown away.
 */
#define REAL_WORK (100 * MSEC)
#define MAX_WASTED_WORK (500 * MSEC)

typedef struct Pacer
{
	const UtilityCall *call; /* NULL for a query, which has the next two */
	StatementRunner run_query;
	const void *query;
	Episode episode;
	TimestampTz deadline; /* of lock_timeout */
	TimestampTz next_notice;
	const char *hint; /* why it gave up */
} Pacer;

/*
 * The transaction that was seen to block no table.  Only a utility statement
 * can change that, so most queries need not look.
 */
static LocalTransactionId harmless;

/* The timer and the rollback need a little of dbcoord.ddl_max_stall too. */
static Duration
allowance(void)
{
	return config_ddl_max_stall * MSEC * 9 / 10;
}

static Duration
time_left(const Pacer *pacer)
{
	return duration_between(GetCurrentTimestamp(), pacer->deadline);
}

/* A table by its name, and anything else in the server's words. */
static char *
lock_name(const LOCKTAG *tag)
{
	Oid relid = tag->locktag_field2;
	StringInfoData description;
	char *name;

	if (tag->locktag_type == LOCKTAG_RELATION &&
		(name = get_rel_name(relid)) != NULL)
		return psprintf("%s.%s", get_namespace_name(get_rel_namespace(relid)),
						name);

	initStringInfo(&description);
	DescribeLockTag(&description, tag);
	return description.data;
}

static char *
awaited_name(const Pacer *pacer)
{
	return id_quoted(utf8_from_cstring(pacer->episode.waiter.label.id));
}

/* Only waiting counts against lock_timeout and in the statistics. */
static void
account_for(Pacer *pacer, const Attempt *attempt)
{
	if (attempt_waited(attempt))
	{
		const char *name = lock_name(&attempt->awaited.tag);

		episode_blocked(&pacer->episode, &attempt->awaited,
						&(LockName){utf8_from_cstring(SCOPE_DDL),
									utf8_from_server(name,
													 (int) strlen(name))});
		episode_wait(&pacer->episode, -1);
	}
	episode_exclude(&pacer->episode, attempt->worked);
	if (pacer->deadline != NO_DEADLINE)
		pacer->deadline += attempt->worked;
}

static bool
run_without_retry(Pacer *pacer, Duration patience, Duration *waited)
{
	Attempt attempt = {0};
	bool done;

	attempt.patience = attempt.ceiling = Min(patience, time_left(pacer));
	episode_attempt(&pacer->episode);
	PG_TRY();
	{
		done = pacer->call == NULL
				   ? attempt_watched(pacer->run_query, pacer->query, &attempt)
				   : attempt_once(pacer->call, &attempt);
	}
	PG_FINALLY();
	{
		/* A wait that ends in an error has stalled the table all the same. */
		*waited += attempt.waited;
	}
	PG_END_TRY();
	account_for(pacer, &attempt);
	return done;
}

static bool
run_while_blocking(Pacer *pacer)
{
	static LocalTransactionId transaction;
	static Duration spent;

	if (transaction != proc_lxid(MyProc))
		spent = 0;
	transaction = proc_lxid(MyProc);

	pacer->hint =
		"This transaction already blocks a table, so its further waits share one dbcoord.ddl_max_stall. Try again, change one table in each transaction, or begin with one LOCK TABLE for all of them.";
	return run_without_retry(pacer, Max(allowance() - spent, 0), &spent);
}

/* Those of the blockers that are still in the way in the same transaction. */
static List *
still_blocking(List *blockers, const LockRef *lock)
{
	List *remaining = NIL;
	ListCell *now;
	ListCell *then;

	foreach(now, lockmgr_blockers(&lock->tag, lock->mode, MyProc))
	{
		const Blocker *a = lfirst(now);

		foreach(then, blockers)
		{
			const Blocker *b = lfirst(then);

			if (a->number == b->number && a->lxid == b->lxid)
				remaining = lappend(remaining, lfirst(now));
		}
	}
	return remaining;
}

/* Will these stay until we join the queue and the deadlock check runs? */
static bool
need_nudge(List *blockers)
{
	ListCell *cell;

	foreach(cell, blockers)
	{
		if (((Blocker *) lfirst(cell))->cancellable)
			return true;
	}
	return waitgraph_leads_here(blockers);
}

/*
 * The server sees a deadlock only while all who are in it are queued.  Several
 * may be backing off, so they all go back at the same times by the clock.
 */
static TimestampTz
next_nudge(TimestampTz now)
{
	return now - now % NUDGE_INTERVAL + NUDGE_INTERVAL;
}

/* Stay out of the queue until another attempt is worth it; false on timeout. */
static bool
back_off(Pacer *pacer, const LockRef *lock, List *blockers)
{
	TimestampTz started = GetCurrentTimestamp();
	TimestampTz nudge = next_nudge(started + NUDGE_INTERVAL / 2);
	MemoryContext scratch =
		AllocSetContextCreate(CurrentMemoryContext, "dbcoord back-off",
							  ALLOCSET_DEFAULT_SIZES);
	MemoryContext context = MemoryContextSwitchTo(scratch);

	while (time_left(pacer) > 0)
	{
		TimestampTz now = GetCurrentTimestamp();
		List *remaining = still_blocking(blockers, lock);

		if (remaining == NIL || (now >= nudge && need_nudge(remaining)))
			break;
		if (now >= nudge)
			nudge = next_nudge(now);
		if (now >= pacer->next_notice)
		{
			ereport(NOTICE,
					errmsg("waiting for %s on %s, %s",
						   GetLockmodeName(DEFAULT_LOCKMETHOD, lock->mode),
						   awaited_name(pacer),
						   describe_blockers(&lock->tag, remaining)),
					errhidecontext(true));
			pacer->next_notice = now + NOTICE_INTERVAL;
		}
		wait_briefly(
			Min(pace_tick(now - started), Min(nudge, pacer->deadline) - now));
		MemoryContextReset(scratch);
	}
	MemoryContextSwitchTo(context);
	MemoryContextDelete(scratch);
	return time_left(pacer) > 0;
}

/* Has a deadlock outlasted our rollback?  A guard's waiter will give way. */
static bool
deadlock_persists(List *blockers)
{
	Bitmapset *reached = waitgraph_reach(blockers);
	Waiter waiter;

	for (int i = -1; (i = bms_next_member(reached, i)) >= 0;)
	{
		if (waiters_find(i, &waiter) && waiter.kind == WAITER_GUARD)
			return false;
	}
	return bms_is_member(proc_number(MyProc), reached);
}

/* No patience outlasts blockers that took longer than the allowance. */
static Duration
next_patience(Duration patience, Duration blockers_took)
{
	if (blockers_took > allowance())
		return FIRST_PATIENCE;
	return Min(Max(patience * 2, blockers_took * 3 / 2), allowance());
}

/*
 * Each round has a memory context, as there may be any number.  Nothing that a
 * utility statement allocates in its caller's context is used after it returns.
 */
static bool
run_with_retries(Pacer *pacer)
{
	Duration patience = FIRST_PATIENCE;
	Duration wasted = 0;
	MemoryContext round =
		AllocSetContextCreate(CurrentMemoryContext, "dbcoord DDL attempt",
							  ALLOCSET_DEFAULT_SIZES);
	MemoryContext context = MemoryContextSwitchTo(round);
	bool done;

	for (;;)
	{
		Attempt attempt = {.ceiling = Min(allowance(), time_left(pacer))};
		TimestampTz queued;
		List *blockers;

		attempt.patience = Min(patience, attempt.ceiling);
		episode_attempt(&pacer->episode);
		done = attempt_undoably(pacer->call, &attempt);
		queued = GetCurrentTimestamp() - attempt.waited;
		account_for(pacer, &attempt);
		if (done)
			break;

		blockers = lockmgr_blockers(&attempt.awaited.tag, attempt.awaited.mode,
									MyProc);
		if (attempt.deadlock != NULL && deadlock_persists(blockers))
			ReThrowError(attempt.deadlock);

		if (attempt.worked > REAL_WORK)
		{
			if (wasted > MAX_WASTED_WORK)
			{
				pacer->hint =
					"The statement was blocked again after long work on a locked table. Take all of its locks first, with one LOCK TABLE.";
				break;
			}
			wasted += attempt.worked;
		}

		episode_note(&pacer->episode, EVENT_DDL_RETRY, blockers);
		if (!back_off(pacer, &attempt.awaited, blockers))
			break;
		patience =
			attempt.deadlock != NULL || need_nudge(blockers)
				? FIRST_PATIENCE
				: next_patience(patience, GetCurrentTimestamp() - queued);
		MemoryContextReset(round);
	}

	MemoryContextSwitchTo(context);
	MemoryContextDelete(round);
	return done;
}

static bool
run_while_harmless(Pacer *pacer)
{
	Duration waited = 0;

	pacer->hint =
		"Nothing was changed. Try again when the blocker has finished, or raise lock_timeout.";
	if (pace_may_use_subtransaction(pacer->call->statement->utilityStmt))
		return run_with_retries(pacer);

	pacer->hint =
		"This transaction has run too many DDL statements to retry another. Try again, or split it.";
	return run_without_retry(pacer, allowance(), &waited);
}

static void
run_paced(Pacer *pacer, bool blocking)
{
	MemoryContext context = CurrentMemoryContext;
	TimestampTz now = GetCurrentTimestamp();
	Utf8 scope = utf8_from_cstring(SCOPE_DDL);
	bool done;

	shmem_attach_if_possible();
	pacer->deadline = LockTimeout > 0 && pacer->call != NULL
						  ? now + LockTimeout * MSEC
						  : NO_DEADLINE;
	episode_begin(&pacer->episode, WAITER_DDL, scope, now);
	PG_TRY();
	{
		done = blocking ? run_while_blocking(pacer) : run_while_harmless(pacer);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		episode_catch(&pacer->episode);
		PG_RE_THROW();
	}
	PG_END_TRY();
	episode_end(&pacer->episode, done ? OUTCOME_GRANTED : OUTCOME_TIMEOUT);

	if (!done)
		ereport(ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
				errmsg("could not get %s on %s: timed out after %s",
					   GetLockmodeName(DEFAULT_LOCKMETHOD,
									   pacer->episode.waiter.mode),
					   awaited_name(pacer),
					   duration_text(pacer->episode.duration)),
				errdetail("It is %s.", describe_refusal(&pacer->episode)),
				errhint("%s", pacer->hint), errreason("coord_ddl_timeout"));
	if (pacer->call != NULL || pacer->episode.waited)
		stats_count_acquired(scope, 1);
}

/* Run any utility statement: pacing can begin later in its transaction. */
void
pace_statement(const UtilityCall *call)
{
	Treatment treatment = TREAT_PLAIN;

	if (config_pace_ddl && !attempt_is_running() && !IsInParallelMode() &&
		call->context != PROCESS_UTILITY_SUBCOMMAND)
		treatment = pace_treatment(call);

	switch (treatment)
	{
		case TREAT_PLAIN:
			utility_run(call);
			break;
		case TREAT_BOUNDED:
			if (pace_transaction_blocks_others())
				run_paced(&(Pacer){.call = call}, true);
			else
				utility_run(call);
			break;
		case TREAT_PACED:
			run_paced(&(Pacer){.call = call}, pace_transaction_blocks_others());
			break;
		case TREAT_CONCURRENT:
			pace_concurrent(call);
			break;
	}
	harmless = InvalidLocalTransactionId;
}

/* Run a query, or a part of one, while dbcoord.pace_ddl is on. */
void
pace_query(StatementRunner run, const void *query)
{
	if (harmless != proc_lxid(MyProc) && !attempt_is_running() &&
		!IsInParallelMode())
	{
		if (pace_transaction_blocks_others())
		{
			run_paced(&(Pacer){.run_query = run, .query = query}, true);
			return;
		}
		harmless = proc_lxid(MyProc);
	}
	run(query);
}
