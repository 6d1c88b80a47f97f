/*
 * settings.c
 *	  The settings that a connection has while it holds a migration guard.
 *
 * holds.c says which guards are held, and the settings follow it, so they
 * do not care how a guard has ended.  The newest guard's terms apply.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"

#include "base/compat.h"
#include "guard/settings.h"
#include "server/override.h"
#include "server/timeouts.h"
#include "state/config.h"

typedef struct Setting
{
	Override override;
	int value;
	bool is_ceiling; /* a lower value that is already in force stays */
} Setting;

/* The values of the first two are arguments. */
enum
{
	SETTING_LOCK_TIMEOUT,
	SETTING_STATEMENT_TIMEOUT,
	SETTING_CLIENT_CHECK
};

/*
 * The connection check frees the guard of a client that is killed during a
 * statement.  The TCP settings free that of an unplugged one in a minute.
 */
static Setting settings[] = {
	{{"lock_timeout"}},
	{{"statement_timeout"}},
	{{"client_connection_check_interval"}, 1000, true},
	{{"dbcoord.pace_ddl"}, true},
	{{"idle_session_timeout"}, 0},
#if HAVE_TRANSACTION_TIMEOUT
	{{"transaction_timeout"}, 0},
#endif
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
	int64 ordinal; /* which named grant of its hold it is */
	int values[NUM_SETTINGS];
	int covered[NUM_SETTINGS]; /* what a newer guard found, SETs included */
	struct Guard *older;
} Guard;

static Guard *newest;
static Guard *reserved;

static void
for_all_overrides(void (*action)(Override *override))
{
	for (int i = 0; i < NUM_SETTINGS; i++)
		action(&settings[i].override);
}

static int
value_under(const GuardTerms *terms, int i)
{
	Setting *setting = &settings[i];
	int current = override_current(&setting->override);

	if (i == SETTING_LOCK_TIMEOUT)
		return terms->lock_timeout;
	if (i == SETTING_STATEMENT_TIMEOUT)
		return terms->statement_timeout;
	if (i == SETTING_CLIENT_CHECK && !can_check_client())
		return 0;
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

/* The guard has just been taken. */
void
guard_settings_apply(const GuardTerms *terms)
{
	const Hold *hold = holds_find(&terms->tag, MODE_EXCLUSIVE, terms->session);
	Guard *guard = reserved;

	reserved = NULL;
	guard->tag = terms->tag;
	guard->session = terms->session;
	guard->ordinal = hold->named;
	guard->older = newest;
	newest = guard;
	config_held_guard = tag_key(&guard->tag);

	for (int i = 0; i < NUM_SETTINGS; i++)
	{
		Override *override = &settings[i].override;

		if (guard->older != NULL)
			guard->older->covered[i] = override_committed(override);
		guard->values[i] = value_under(terms, i);
		override_set(override, guard->values[i], guard->values[i]);
	}

	/* The server starts them with a statement, and this one may yet migrate. */
	timeouts_start_statement();
}

static void
resume(const Guard *guard)
{
	for (int i = 0; i < NUM_SETTINGS; i++)
		override_set(&settings[i].override, guard->covered[i],
					 guard->values[i]);
}

static bool
is_held(const Guard *guard)
{
	const Hold *hold = holds_find(&guard->tag, MODE_EXCLUSIVE, guard->session);

	return hold != NULL && hold->named >= guard->ordinal;
}

/*
 * Catch up with holds.c.  Raises no error, as it runs during commit.  No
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

	config_held_guard = newest != NULL ? tag_key(&newest->tag) : 0;
	if (newest == NULL)
	{
		for_all_overrides(override_clear);
		timeouts_start_transaction();
	}
	else if (newest_ended)
		resume(newest);
}

/* The same, and stop the timers that the server would leave running. */
void
guard_settings_after_transaction(void)
{
	timeouts_after_transaction();
	if (unlikely(newest != NULL))
		timeouts_stop_transaction();
	guard_settings_follow();
}

/* Call between statements: to a holder, RESET means the guard's value. */
void
guard_settings_refresh(void)
{
	if (unlikely(newest != NULL) && !IsInParallelMode())
		for_all_overrides(override_refresh);
}

void
guard_settings_after_reset_all(void)
{
	for_all_overrides(override_forget_earlier);
}
