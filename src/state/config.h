/*
 * config.h
 *	  The dbcoord.* settings.
 */
#ifndef DBCOORD_CONFIG_H
#define DBCOORD_CONFIG_H

#include "base/duration.h"

typedef enum OnlineDdl
{
	ONLINE_DDL_AUTO,
	ONLINE_DDL_OFF,
	ONLINE_DDL_LIMIT,
	ONLINE_DDL_ON
} OnlineDdl;

/* What dbcoord-run --check judges this connection's statements for. */
typedef enum Check
{
	CHECK_NONE,
	CHECK_DBCOORD,
	CHECK_STOCK
} Check;

/* The words of dbcoord.log_events. */
typedef enum LogGroup
{
	LOG_GROUP_GUARD = 1 << 0,
	LOG_GROUP_DDL = 1 << 1,
	LOG_GROUP_LEASE = 1 << 2,
	LOG_GROUP_TIMEOUT = 1 << 3,
	LOG_GROUP_EVICT = 1 << 4
} LogGroup;

extern int config_default_timeout; /* ms, or -1 for no limit */
extern int config_max_waiters;	   /* -1 for no limit */
extern int config_max_locks;	   /* -1 for half the lock table */
extern bool config_step_aside;
extern bool config_pace_ddl;
extern int config_ddl_max_stall;	   /* ms */
extern int config_online_ddl;		   /* an OnlineDdl */
extern int config_online_ddl_min_size; /* kB */
extern bool config_ddl_background;
extern char *config_guard_name;
extern int config_check;	  /* a Check */
extern int config_log_groups; /* LogGroups */

extern bool config_defined;

/* The key of the newest guard that this connection holds, or 0. */
extern int64 config_held_guard;

extern void config_define(void);
extern int64 config_guard(void);
extern bool ddl_goes_online(void);
extern Duration ddl_rollback_limit(void);

/* Call before using the settings: loading may have been no time to define them. */
static inline void
config_require(void)
{
	if (unlikely(!config_defined))
		config_define();
}

static inline bool
pacing_is_on(void)
{
	return config_pace_ddl || config_online_ddl > ONLINE_DDL_OFF ||
		   config_check != CHECK_NONE;
}

#endif /* DBCOORD_CONFIG_H */
