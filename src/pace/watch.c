/*
 * watch.c
 *	  Measuring how long a paced transaction holds up others, and acting on it.
 *
 * A ticker samples whether anybody waits for this backend's tables or rows, and
 * adds up the time for the transaction: its stall.  It does not matter who
 * waits, so impatient waiters count; nor what we are doing, so idling does.
 *
 * Two rules go by that measure.
 *
 * A transaction may wait for a lock only until its waiting has held up others
 * for dbcoord.ddl_max_stall.  Then the statement fails with 55P03.  Only tables
 * that it blocks count here, since rows were never pacing's concern.
 *
 * And a transaction whose whole stall reaches the limit that dbcoord.online_ddl
 * sets is doomed.  We cancel its statement, and fail every later one and the
 * commit.  That frees nothing while it is idle or in a savepoint, so if the
 * stall goes on, we end the connection.
 *
 * The handler can only send signals.  Their errors get our words on the way out
 * of a statement or, if they are raised outside one, as they are reported.
 */
#include "postgres.h"

#include <signal.h>

#include "access/xact.h"
#include "catalog/namespace.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "pace/watch.h"
#include "pace/wording.h"
#include "server/cancel.h"
#include "server/holdup.h"
#include "server/ticker.h"
#include "state/config.h"
#include "state/duty.h"
#include "state/rollbacks.h"

typedef enum Verdict
{
	VERDICT_NONE,
	VERDICT_STOP_WAITING, /* for the statement; the others are for good */
	VERDICT_DOOMED,
	VERDICT_TERMINATED
} Verdict;

/* The handler changes these, and only while "watching" is set. */
static volatile sig_atomic_t watching;
static volatile sig_atomic_t ticking;
static volatile Instant last_tick;
static volatile struct
{
	Stall stall;
	bool forbids_waiting;
	Verdict verdict;
	bool cancelled; /* for being doomed */
	int waiters;	/* the most at one time */
	Oid table;
	LockRef awaited; /* at VERDICT_STOP_WAITING */
	Duration waited;
} seen;

/* A statement that is running. */
typedef struct Frame
{
	const Watched *statement;
	Duration stall_before;
	const struct Frame *outer;
} Frame;

static volatile Pacing pacing;
static const Frame *innermost;
static bool paused;
static bool reported;

/* For a message, if the catalogs cannot say which table "seen" has. */
static Label suspect;
static Oid suspect_relid;

/* The statement that has held up others the most. */
static Duration culprit_stall;
static char *culprit_advice;

/* As of the last statement under pacing: a guard can end before the commit. */
static volatile Duration rollback_limit;

/* Hashes of the statements that changed something, and of those and the last. */
static uint64 history;
static uint64 fingerprint;

static Duration
stall_limit(void)
{
	return config_ddl_max_stall * MSEC;
}

/* The timer and the rollback need a little of the limit too. */
Duration
watch_allowance(void)
{
	return stall_limit() * 9 / 10;
}

static Duration
tick_interval(void)
{
	return Min(Max(stall_limit() / 40, MSEC), 10 * MSEC);
}

/* Maintenance, paced DDL, jobs, and calls on steps and leases are not traffic. */
static bool
is_exempt(int number)
{
	return waiters_include(number) || holdup_is_maintenance(number) ||
		   duty_has(number, DUTY_CONCURRENT | DUTY_JOB | DUTY_WORKER);
}

static void
judge_waiting(const Holdup *holdup, Duration passed)
{
	LockRef lock = {0};
	bool queued = lockmgr_awaited(my_proc_number(), &lock.tag, &lock.mode) &&
				  lockmgr_lasts_for_transaction(&lock.tag);

	if (!(queued || pacing == PACING_BACKING_OFF) ||
		pacing == PACING_CONCURRENT ||
		!(holdup->on_blocked ||
		  (holdup->on_request && pacing == PACING_ONLY_TRY)))
		return;

	seen.stall.while_waiting += passed;
	seen.forbids_waiting = seen.stall.while_waiting >= watch_allowance();

	/* Where pacing runs the statement, it asks, and stops by itself. */
	if (seen.forbids_waiting && pacing == PACING_NONE &&
		seen.verdict <= VERDICT_STOP_WAITING)
	{
		seen.awaited = lock;
		seen.waited = duration_between(lockmgr_queued_since(my_proc_number()),
									   GetCurrentTimestamp());
		seen.verdict = VERDICT_STOP_WAITING;
		(void) cancel_self(); /* or else at the next tick */
	}
}

/* A late tick can pass both marks, and then the cancel gets its chance first. */
static void
judge_stall(void)
{
	if (seen.verdict == VERDICT_DOOMED &&
		seen.stall.total / 18 >= rollback_limit / 10)
	{
		seen.verdict = VERDICT_TERMINATED;
		terminate_self();
	}
	else if (seen.verdict < VERDICT_DOOMED &&
			 seen.stall.total >= rollback_limit)
		seen.verdict = VERDICT_DOOMED;

	if (seen.verdict == VERDICT_DOOMED && !seen.cancelled)
		seen.cancelled = cancel_self();
}

/* Runs in a signal handler.  It stops ticking by itself, to save system calls. */
static void
handle_tick(void)
{
	Instant now = instant_now();
	Duration passed = now - last_tick;
	Holdup holdup;

	ticking = watching;
	if (!watching)
		return;
	last_tick = now;
	ticker_set(TICKER_WATCH, tick_interval());

	seen.forbids_waiting = false;
	holdup = holdup_sample(is_exempt);
	if (holdup.waiters == 0)
		return;

	/* If this tick is late, count no more than anybody can have waited. */
	passed = Min(passed, Max(holdup.longest, tick_interval()));
	seen.stall.total += passed;
	seen.waiters = Max(seen.waiters, holdup.waiters);
	if (OidIsValid(holdup.table))
		seen.table = holdup.table;

	judge_waiting(&holdup, passed);
	judge_stall();
}

static void
keep_ticking(void)
{
	watching = true;
	if (!ticking)
	{
		ticking = true;
		ticker_set(TICKER_WATCH, tick_interval());
	}
}

static void
start_watching(void)
{
	if (pacing_is_on())
		rollback_limit = ddl_rollback_limit();
	if (watching || paused || !ticker_is_available())
		return;

	shmem_attach_if_possible();
	ticker_prepare(TICKER_WATCH, handle_tick, "paced DDL");
	cancels_start_counting();
	duty_set(DUTY_WATCHED, true);
	last_tick = instant_now();
	keep_ticking();
}

/* Once it has begun, it lasts for the transaction, whatever the settings. */
bool
watch_is_on(void)
{
	return (watching || pacing_is_on()) && !IsInParallelMode();
}

/* For the rest of the statement that runs. */
void
watch_pause(void)
{
	watching = false;
	paused = true;
}

/* The statement that begins is about this table, by name or by OID. */
void
watch_suspect(const char *table, Oid relid)
{
	/* Once somebody waits, it is for what came before. */
	if (seen.stall.total > 0)
		return;
	suspect_relid = relid;
	if (table != NULL)
		ddl_label_text(&suspect, table);
}

static void
record_event(void)
{
	if (!reported)
		events_record(EVENT_DDL_BLOCKING, &suspect, GetOuterUserId(),
					  seen.stall.total, NIL);
	reported = true;
}

static void
blame(const Frame *frame)
{
	const Watched *statement = frame->statement;
	Duration own = seen.stall.total - frame->stall_before;
	const char *advice;

	if (likely(own <= culprit_stall) ||
		(advice = statement->advise(statement->arg)) == NULL)
		return;
	advice = MemoryContextStrdup(TopMemoryContext, advice);
	if (culprit_advice != NULL)
		pfree(culprit_advice);
	culprit_advice = unconstify(char *, advice);
	culprit_stall = own;
}

static Complaint
word_stall(void)
{
	const char *table;
	const char *how_long = duration_text(seen.stall.total);
	Complaint complaint = {ERRCODE_OBJECT_IN_USE,
						   .reason = "coord_ddl_blocking"};

	if (IsTransactionState() && !ddl_label_table(&suspect, seen.table) &&
		!OidIsValid(seen.table))
		(void) ddl_label_table(&suspect, suspect_relid);
	table = suspect.id[0] != '\0'
				? psprintf("table %s", ddl_label_quoted(&suspect))
				: "a table";
	strlcpy(suspect.scope, SCOPE_DDL, sizeof(suspect.scope));
	record_event();

	/* We may be in a query that the culprit's function or trigger has run. */
	for (const Frame *frame = innermost; frame != NULL; frame = frame->outer)
		blame(frame);

	complaint.message = psprintf(
		seen.verdict == VERDICT_TERMINATED
			? "terminating connection because its migration held up traffic on %s for %s"
		: seen.verdict == VERDICT_DOOMED
			? "canceling migration because it held up traffic on %s for %s"
			: "this migration has held up traffic on %s for %s",
		table, how_long);
	complaint.detail = psprintf(
		"%d %s waited for it at one time, and dbcoord.ddl_max_stall is %s.%s",
		seen.waiters, seen.waiters == 1 ? "connection" : "connections",
		duration_text(stall_limit()),
		seen.verdict >= VERDICT_DOOMED
			? " Nothing of this transaction will be committed."
			: "");
	complaint.hint = culprit_stall * 2 >= Min(seen.stall.total, stall_limit())
						 ? culprit_advice
						 : ADVICE_COMMIT_SOONER;
	if (seen.verdict >= VERDICT_DOOMED)
		rollbacks_remember(fingerprint, rollback_limit, complaint.message,
						   complaint.hint);
	return complaint;
}

static Complaint
word_wait(void)
{
	Contention contention;
	LockRef awaited = seen.awaited;

	contention_begin(&contention, WAITER_DDL, utf8_from_cstring(SCOPE_DDL),
					 GetCurrentTimestamp() - seen.waited);
	ddl_note_awaited(&contention, &awaited);
	contention_end(&contention, OUTCOME_TIMEOUT);
	return ddl_timeout(&contention, HINT_ALREADY_BLOCKS);
}

static bool
is_own_cancel(int sqlstate)
{
	return sqlstate == ERRCODE_QUERY_CANCELED && seen.verdict != VERDICT_NONE &&
		   cancel_was_own();
}

/* Give our words to an error that one of our signals has caused. */
void
watch_explain(ErrorData *error)
{
	if (likely(seen.verdict == VERDICT_NONE))
		return;

	if (error->elevel == ERROR && is_own_cancel(error->sqlerrcode))
		reword_error(error, seen.verdict == VERDICT_STOP_WAITING
								? word_wait()
								: word_stall());
	else if (error->elevel == FATAL &&
			 error->sqlerrcode == ERRCODE_ADMIN_SHUTDOWN &&
			 seen.verdict == VERDICT_TERMINATED)
		reword_error(error, word_stall());
}

/* Fail a doomed transaction, or warn one that would be. */
static void
deliver_verdict(void)
{
	if (likely(seen.stall.total == 0))
		return;

	if (seen.verdict != VERDICT_NONE)
		cancel_withdraw();
	if (seen.verdict >= VERDICT_DOOMED)
		report_complaint(ERROR, word_stall());
	if (seen.stall.total >= stall_limit() && !reported)
		report_complaint(WARNING, word_stall());
}

/*
 * Replicas send the same migration, and each would stall traffic anew.  Reads
 * are left out of its history, as a driver's vary with what it has cached.
 */
static void
refuse_repeat(const Watched *statement)
{
	uint64 now = hash_combine64(history, statement->text);
	Complaint complaint = {ERRCODE_OBJECT_IN_USE,
						   .reason = "coord_ddl_blocking"};

	if (statement->changes)
		history = now;
	fingerprint = hash_combine64(
		now,
		hash_bytes_extended((const unsigned char *) namespace_search_path,
							(int) strlen(namespace_search_path),
							ddl_goes_online() ? config_online_ddl_min_size + 1L
											  : 0));

	if (!rollbacks_find(fingerprint, rollback_limit, &complaint.message,
						&complaint.hint))
		return;
	complaint.detail =
		"That happened less than a minute ago, so the same statements were not run again.";
	report_complaint(ERROR, complaint);
}

void
watch_statement(const Watched *statement)
{
	MemoryContext context = CurrentMemoryContext;
	const Frame frame = {statement, seen.stall.total, innermost};
	bool was_paused = paused;

	start_watching();
	deliver_verdict();
	if (innermost == NULL && statement->text != 0)
		refuse_repeat(statement);

	innermost = &frame;
	PG_TRY();
	{
		statement->run(statement->arg);
	}
	PG_CATCH();
	{
		int cancels = cancels_counted();
		ErrorData *error;

		innermost = frame.outer;
		paused = was_paused;
		if (!is_own_cancel(geterrcode()))
			PG_RE_THROW();

		/* lock_timeout can fire while the server is raising our cancel. */
		cancel_clear(cancels);
		MemoryContextSwitchTo(context);
		blame(&frame);

		/* As a cancel, it passes the handlers of the user's code on its way. */
		if (seen.verdict >= VERDICT_DOOMED && innermost != NULL)
			PG_RE_THROW();
		error = CopyErrorData();
		FlushErrorState();
		watch_explain(error);
		ReThrowError(error);
	}
	PG_END_TRY();
	innermost = frame.outer;
	paused = was_paused;

	start_watching();
	blame(&frame);
	deliver_verdict();
}

void
watch_set_pacing(Pacing now)
{
	pacing = now;
}

/* Safe in a signal handler. */
bool
watch_forbids_waiting(void)
{
	return seen.forbids_waiting;
}

Stall
watch_stall(void)
{
	return seen.stall;
}

/*
 * A try has been rolled back.  Pacing bounds the stall of each, so if that has
 * let all waiters go, it does not count for the transaction.
 */
void
watch_forgive(Stall before)
{
	if (seen.verdict >= VERDICT_DOOMED || holdup_sample(is_exempt).waiters > 0)
		return;
	seen.stall = before;
	seen.forbids_waiting = false;
}

/* From here on a cancel could only cut short the wait for a standby. */
void
watch_before_commit(void)
{
	watching = false;
	deliver_verdict();
}

void
watch_after_transaction(void)
{
	if (likely(last_tick == 0))
		return;

	watching = false;
	if (seen.stall.total >= stall_limit())
	{
		strlcpy(suspect.scope, SCOPE_DDL, sizeof(suspect.scope));
		record_event();
	}
	if (seen.verdict == VERDICT_TERMINATED)
		return;
	if (seen.verdict != VERDICT_NONE)
		cancel_withdraw();

	memset(unvolatize(char *, (volatile char *) &seen), 0, sizeof(seen));
	reported = false;
	culprit_stall = 0;
	history = 0;
	suspect.id[0] = '\0';
	suspect_relid = InvalidOid;

	/* A statement that commits as it goes is watched in its next transaction. */
	duty_set(DUTY_WATCHED, innermost != NULL);
	last_tick = innermost != NULL ? instant_now() : 0;
	if (innermost != NULL && !paused)
		keep_ticking();
}
