/*
 * guard_settings.c
 *	  The settings that a connection has while it holds a migration guard.
 *
 * The ledger says which guards are held, and the settings follow it, so they
 * do not care how a guard has ended.  The newest guard's terms apply.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/memutils.h"

#include "base/compat.h"
#include "features/guard_settings.h"
#include "server/overlay.h"

typedef struct Guard
{
	GuardTerms terms;
	int64 ordinal; /* which claim of its hold it is */
	struct Guard *older;
} Guard;

typedef struct Setting
{
	Overlay overlay;
	int value;
	bool is_ceiling; /* a lower value that is already in force stays */
} Setting;

static Overlay lock_timeout = {"lock_timeout"};
static Overlay statement_timeout = {"statement_timeout"};

/*
 * The connection check frees the guard of a client that is killed during a
 * statement.  The TCP settings free that of an unplugged one in a minute.
 */
static Setting fixed[] = {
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

static Guard *newest;
static Guard *reserved;

static void
for_all_overlays(void (*action)(Overlay *overlay))
{
	action(&lock_timeout);
	action(&statement_timeout);
	for (int i = 0; i < (int) lengthof(fixed); i++)
		action(&fixed[i].overlay);
}

static void
put_in_force(const GuardTerms *terms)
{
	overlay_set(&lock_timeout, terms->lock_timeout);
	overlay_set(&statement_timeout, terms->statement_timeout);
	for (int i = 0; i < (int) lengthof(fixed); i++)
	{
		Setting *setting = &fixed[i];
		int current = overlay_current(&setting->overlay);

		overlay_set(&setting->overlay, setting->is_ceiling && current > 0
										   ? Min(current, setting->value)
										   : setting->value);
	}
}

/* Call before taking a guard, so that guard_settings_apply cannot fail. */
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

	*reserved = (Guard){*terms, hold->claims, newest};
	newest = reserved;
	reserved = NULL;
	put_in_force(terms);
}

static bool
is_held(const Guard *guard)
{
	const Hold *hold =
		holds_find(&guard->terms.tag, MODE_EXCLUSIVE, guard->terms.session);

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

/* Catch up with the ledger.  Raises no error, as it runs during commit. */
void
guard_settings_follow(void)
{
	bool newest_ended;

	if (likely(newest == NULL))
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
		put_in_force(&newest->terms);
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
