/*
 * guard_settings.c
 *	  The settings that a connection has while it holds a migration guard.
 *
 * The ledger says which guards are held, and the settings follow it, so they
 * do not care how a guard has ended.  The newest guard's terms apply.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "tcop/pquery.h"
#include "tcop/tcopprot.h"
#include "utils/memutils.h"

#include "base/compat.h"
#include "features/guard_settings.h"
#include "server/overlay.h"

typedef struct Setting
{
	Overlay overlay;
	int value;
	bool is_ceiling; /* a lower value that is already in force stays */
} Setting;

/* The values of these two are arguments. */
enum
{
	SETTING_LOCK_TIMEOUT,
	SETTING_STATEMENT_TIMEOUT
};

/*
 * The connection check frees the guard of a client that is killed during a
 * statement.  The TCP settings free that of an unplugged one in a minute.
 */
static Setting settings[] = {
	{{"lock_timeout"}},
	{{"statement_timeout"}},
	{{"dbcoord.pace_ddl"}, true},
	{{"idle_session_timeout"}, 0},
#if HAVE_TRANSACTION_TIMEOUT
	{{"transaction_timeout"}, 0},
#endif
	{{"client_connection_check_interval"}, 1000, true},
	{{"tcp_keepalives_idle"}, 30, true},
	{{"tcp_keepalives_interval"}, 10, true},
	{{"tcp_keepalives_count"}, 3, true},
	{{"tcp_user_timeout"}, 60000, true},
};

#define NUM_SETTINGS ((int) lengthof(settings))

typedef struct Guard
{
	LOCKTAG tag;
	bool session;
	int64 ordinal; /* which claim of its hold it is */
	int values[NUM_SETTINGS];
	int covered[NUM_SETTINGS]; /* what a newer guard found, SETs included */
	struct Guard *older;
} Guard;

static Guard *newest;
static Guard *reserved;
static bool started_statement_timer;

static void
for_all_overlays(void (*action)(Overlay *overlay))
{
	for (int i = 0; i < NUM_SETTINGS; i++)
		action(&settings[i].overlay);
}

static int
value_under(const GuardTerms *terms, int i)
{
	Setting *setting = &settings[i];
	int current = overlay_current(&setting->overlay);

	if (i == SETTING_LOCK_TIMEOUT)
		return terms->lock_timeout;
	if (i == SETTING_STATEMENT_TIMEOUT)
		return terms->statement_timeout;
	return setting->is_ceiling && current > 0 ? Min(current, setting->value)
											  : setting->value;
}

/* Call before taking a guard, so that guard_settings_apply has its memory. */
void
guard_settings_reserve(void)
{
	if (reserved == NULL)
		reserved = MemoryContextAlloc(TopMemoryContext, sizeof(Guard));
}

/* The server starts these with a statement, and this one may yet migrate. */
static void
start_statement_timers(void)
{
	if (MyProcPort == NULL)
		return;
	if (StatementTimeout > 0)
	{
		enable_timeout_after(STATEMENT_TIMEOUT, StatementTimeout);
		started_statement_timer = true;
	}
	if (client_connection_check_interval > 0)
		enable_timeout_after(CLIENT_CONNECTION_CHECK_TIMEOUT,
							 client_connection_check_interval);
}

/* The guard has just been taken. */
void
guard_settings_apply(const GuardTerms *terms)
{
	const Hold *hold = holds_find(&terms->tag, MODE_EXCLUSIVE, terms->session);
	Guard *guard = reserved;

	reserved = NULL;
	guard->tag = terms->tag;
	guard->session = terms->session;
	guard->ordinal = hold->claims;
	guard->older = newest;
	newest = guard;

	for (int i = 0; i < NUM_SETTINGS; i++)
	{
		Overlay *overlay = &settings[i].overlay;

		if (guard->older != NULL)
			guard->older->covered[i] = overlay_committed(overlay);
		guard->values[i] = value_under(terms, i);
		overlay_set(overlay, guard->values[i], guard->values[i]);
	}
	start_statement_timers();
}

static void
resume(const Guard *guard)
{
	for (int i = 0; i < NUM_SETTINGS; i++)
		overlay_set(&settings[i].overlay, guard->covered[i], guard->values[i]);
}

static bool
is_held(const Guard *guard)
{
	const Hold *hold = holds_find(&guard->tag, MODE_EXCLUSIVE, guard->session);

	return hold != NULL && hold->claims >= guard->ordinal;
}

static void
withdraw(void)
{
	for_all_overlays(overlay_clear);

#if HAVE_TRANSACTION_TIMEOUT
	/* The assign hook does this, but not while a subtransaction aborts. */
	if (IsSubTransaction() && TransactionTimeout > 0 &&
		!get_timeout_active(TRANSACTION_TIMEOUT))
		enable_timeout_after(TRANSACTION_TIMEOUT, TransactionTimeout);
#endif
}

/*
 * Catch up with the ledger.  Raises no error, as it runs during commit.  No
 * setting can change in parallel mode, so that waits for the statement's end.
 */
void
guard_settings_follow(void)
{
	bool newest_ended;

	if (likely(newest == NULL) || IsInParallelMode())
		return;

	newest_ended = !is_held(newest);
	for (Guard **link = &newest; *link != NULL;)
	{
		Guard *guard = *link;

		if (is_held(guard))
			link = &guard->older;
		else
		{
			*link = guard->older;
			pfree(guard);
		}
	}

	if (newest == NULL)
		withdraw();
	else if (newest_ended)
		resume(newest);
}

/* The same, and stop the timers that the server would leave running. */
void
guard_settings_after_transaction(void)
{
	/*
	 * It stops this one before it commits, and a deferred trigger can take a
	 * guard after that.  A procedure's commit is not the statement's end.
	 */
	if (unlikely(started_statement_timer) && ActivePortal == NULL)
	{
		disable_timeout(STATEMENT_TIMEOUT, false);
		started_statement_timer = false;
	}

	/* It leaves this one while the setting is 0, whatever SET has started it. */
	if (HAVE_TRANSACTION_TIMEOUT && newest != NULL)
		disable_timeout(TRANSACTION_TIMEOUT, false);

	guard_settings_follow();
}

/* Call between statements: to a holder, RESET means the guard's value. */
void
guard_settings_refresh(void)
{
	if (unlikely(newest != NULL) && !IsInParallelMode())
		for_all_overlays(overlay_refresh);
}

void
guard_settings_after_reset_all(void)
{
	for_all_overlays(overlay_forget_earlier);
}
