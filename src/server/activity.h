/*
 * activity.h
 *	  Who the other connections are, and what the caller may know of them.
 */
#ifndef DBCOORD_ACTIVITY_H
#define DBCOORD_ACTIVITY_H

#include "utils/backend_status.h"

/* A connection's row of pg_stat_activity, in part. */
typedef struct Activity
{
	int pid;
	Oid role;
	BackendState state;
	TimestampTz xact_start; /* 0 outside a transaction */
	char application[NAMEDATALEN];

	/* From its row of pg_stat_progress_create_index, if it has one: */
	Oid indexed_table;
	bool is_building; /* else it is checking */
	int64 done;
	int64 total;
} Activity;

typedef struct Activities
{
	int count;
	Activity entries[FLEXIBLE_ARRAY_MEMBER]; /* by pid */
} Activities;

extern bool activity_of(int pid, Activity *activity);
extern Activities *activities_read(void);
extern const Activity *activities_find(const Activities *activities, int pid);
extern const char *activity_state_text(const Activity *activity);

extern bool may_see_role(Oid role);
extern bool may_see_database(Oid database);

#endif /* DBCOORD_ACTIVITY_H */
