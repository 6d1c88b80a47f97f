/*
 * config.c
 *	  The dbcoord.* settings.
 *
 * None may be PGC_POSTMASTER: defining one after start-up is a FATAL error,
 * and dbcoord need not be preloaded.
 */
#include "postgres.h"

#include <limits.h>

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/varlena.h"

#include "base/compat.h"
#include "base/key.h"
#include "server/override.h"
#include "server/ticker.h"
#include "state/config.h"
#include "state/runlog.h"

int config_default_timeout = 10000;
int config_max_waiters = -1;
int config_max_locks = -1;
bool config_step_aside = true;
bool config_pace_ddl = false;
int config_ddl_max_stall = 500;
int config_online_ddl = ONLINE_DDL_AUTO;
int config_online_ddl_min_size = 8192;
bool config_ddl_background = false;
char *config_guard_name = "";
int config_check = CHECK_NONE;
int config_log_groups;
int64 config_held_guard;

bool config_defined;

static char *log_events;
static char *run_name;

/* Under "auto", a migration is rolled back no sooner than this. */
#define AUTO_ROLLBACK_MS 3000

/* The key of the outermost guard that this connection migrates under, or 0. */
int64
config_guard(void)
{
	if (config_guard_name[0] == '\0')
		return config_held_guard;
	return name_key(&(LockName){utf8_from_cstring(SCOPE_GUARD),
								utf8_from_server_cstring(config_guard_name)});
}

static bool
auto_applies(void)
{
	return config_online_ddl == ONLINE_DDL_AUTO &&
		   (config_check == CHECK_DBCOORD ||
			(config_pace_ddl &&
			 (config_held_guard != 0 || config_guard_name[0] != '\0')));
}

bool
ddl_goes_online(void)
{
	return config_check != CHECK_STOCK &&
		   (config_online_ddl == ONLINE_DDL_ON || auto_applies());
}

/* The stall at which a migration is rolled back. */
Duration
ddl_rollback_limit(void)
{
	if (auto_applies())
		return Max(config_ddl_max_stall, AUTO_ROLLBACK_MS) * MSEC;
	return config_online_ddl > ONLINE_DDL_OFF ? config_ddl_max_stall * MSEC
											  : FOREVER;
}

/*
 * Call this after defining a setting that only superusers may change.
 *
 * Until then the server takes a connection option of that name from anyone, and
 * forgets the configured value for it.  If the option is refused now, the DBA's
 * value would be lost.  So we end the connection, as preloading would have.
 */
static void
refuse_lost_option(const char *name, bool had_option)
{
	if (had_option && !setting_is_from_client(name))
		ereport(FATAL, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("permission denied to set parameter \"%s\"", name),
				errdetail("It was given as a connection option."));
}

static void
define_limit(const char *name, const char *summary, const char *detail,
			 int *variable)
{
	bool had_option = setting_is_from_client(name);

	DefineCustomIntVariable(name, summary, detail, variable, -1, -1, INT_MAX,
							PGC_SUSET, 0, NULL, NULL, NULL);
	refuse_lost_option(name, had_option);
}

static const struct config_enum_entry log_words[] = {{"guard", LOG_GROUP_GUARD},
													 {"ddl", LOG_GROUP_DDL},
													 {"lease", LOG_GROUP_LEASE},
													 {"timeout",
													  LOG_GROUP_TIMEOUT},
													 {"evict", LOG_GROUP_EVICT},
													 {"all", ~0},
													 {NULL}};

static bool
check_log_events(char **value, void **extra, GucSource source)
{
	List *words;
	bool known = SplitIdentifierString(pstrdup(*value), ',', &words);
	int groups = 0;
	ListCell *cell;

	foreach(cell, words)
	{
		const struct config_enum_entry *word = log_words;

		while (word->name != NULL && strcmp(word->name, lfirst(cell)) != 0)
			word++;
		known &= word->name != NULL;
		groups |= word->val;
	}
	if (!known)
	{
		GUC_check_errhint(
			"List any of guard, ddl, lease, timeout and evict, or write all.");
		return false;
	}

	if ((*extra = guc_extra_alloc(sizeof(int))) == NULL)
		return false;
	*(int *) *extra = groups;
	return true;
}

static void
assign_log_events(const char *value, void *extra)
{
	config_log_groups = *(int *) extra;
}

static void
define_log_events(const char *name)
{
	bool had_option = setting_is_from_client(name);

	DefineCustomStringVariable(
		name, "Sets which of dbcoord's events are written to the server's log.",
		"A list out of guard, ddl, lease, timeout and evict, or all.",
		&log_events, "guard, ddl, evict", PGC_SUSET, GUC_LIST_INPUT,
		check_log_events, assign_log_events, NULL);
	refuse_lost_option(name, had_option);
}

static const struct config_enum_entry online_ddl_options[] = {
	{"auto", ONLINE_DDL_AUTO},
	{"off", ONLINE_DDL_OFF},
	{"limit", ONLINE_DDL_LIMIT},
	{"on", ONLINE_DDL_ON},
	{"false", ONLINE_DDL_OFF, true},
	{"true", ONLINE_DDL_ON, true},
	{NULL}};

static bool
check_online_ddl(int *value, void **extra, GucSource source)
{
	if (*value <= ONLINE_DDL_OFF || ticker_is_available())
		return true;
	GUC_check_errcode(ERRCODE_FEATURE_NOT_SUPPORTED);
	GUC_check_errdetail("It needs POSIX timers, which this platform lacks.");
	return false;
}

static void
define_all(void)
{
	DefineCustomIntVariable(
		"dbcoord.default_timeout",
		"Sets how long a lock is waited for if neither the call nor a policy says.",
		"0 does not wait, and -1 waits without limit.", &config_default_timeout,
		10000, -1, INT_MAX, PGC_USERSET, GUC_UNIT_MS, NULL, NULL, NULL);

	define_limit(
		"dbcoord.max_waiters",
		"Sets how many connections may wait for dbcoord locks at one time.",
		"Waiters for a migration guard are exempt. -1 means no limit.",
		&config_max_waiters);

	define_limit(
		"dbcoord.max_locks",
		"Sets how many locks all connections together may hold beyond max_locks_per_transaction each.",
		"-1 means half of the server's lock table.", &config_max_locks);

	DefineCustomBoolVariable(
		"dbcoord.step_aside",
		"Lets concurrent index builds ignore a connection that waits for a migration guard.",
		"When off, the waiter fails if the guard's holder waits for it.",
		&config_step_aside, true, PGC_USERSET, 0, NULL, NULL, NULL);

	DefineCustomBoolVariable(
		"dbcoord.pace_ddl",
		"Keeps DDL that waits for a table lock from stalling other traffic.",
		"A migration guard turns it on.", &config_pace_ddl, false, PGC_USERSET,
		0, NULL, NULL, NULL);

	DefineCustomIntVariable(
		"dbcoord.ddl_max_stall",
		"Sets how long a paced migration may hold up others.", NULL,
		&config_ddl_max_stall, 500, 1, INT_MAX, PGC_USERSET, GUC_UNIT_MS, NULL,
		NULL, NULL);

	DefineCustomEnumVariable(
		"dbcoord.online_ddl",
		"Sets what becomes of a migration that holds up traffic.",
		"Under \"limit\" it is rolled back. Under \"on\", indexes and constraints are also made online. \"auto\" does both under a guard.",
		&config_online_ddl, ONLINE_DDL_AUTO, online_ddl_options, PGC_USERSET, 0,
		check_online_ddl, NULL, NULL);
	DefineCustomIntVariable(
		"dbcoord.online_ddl_min_size",
		"Sets the size from which a table's indexes and constraints are made online.",
		NULL, &config_online_ddl_min_size, 8192, 0, INT_MAX, PGC_USERSET,
		GUC_UNIT_KB, NULL, NULL, NULL);
	DefineCustomBoolVariable(
		"dbcoord.ddl_background",
		"Builds indexes that are not unique after the commit, and has nobody wait for them.",
		NULL, &config_ddl_background, false, PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomStringVariable(
		"dbcoord.guard",
		"Names the migration guard that another connection holds for this one.",
		"dbcoord-run sets it for its command.", &config_guard_name, "",
		PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomStringVariable(
		"dbcoord.run",
		"Names the run of dbcoord-run that this connection reports to.",
		"dbcoord-run sets it for its command.", &run_name, "", PGC_USERSET, 0,
		NULL, runlog_join, NULL);
	define_log_events("dbcoord.log_events");

	MarkGUCPrefixReserved("dbcoord");
}

/*
 * A definition can be neither undone nor repeated, so it is all or nothing.
 * The warning about a bad value that was set earlier could serve a cancel, or
 * fail to be sent.
 */
void
config_define(void)
{
	bool exit_on_error = ExitOnAnyError;

	/* There the server would drop the configured values, limits included. */
	if (IsInParallelMode())
		return;

	HOLD_INTERRUPTS();
	ExitOnAnyError = true;
	define_all();
	ExitOnAnyError = exit_on_error;
	RESUME_INTERRUPTS();
	config_defined = true;
}
