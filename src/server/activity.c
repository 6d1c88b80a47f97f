/*
 * activity.c
 *	  Who the other connections are, and what the caller may know of them.
 */
#include "postgres.h"

#include "catalog/pg_authid.h"
#include "commands/progress.h"
#include "miscadmin.h"

#include "base/compat.h"
#include "server/activity.h"

static int
compare_pids(const void *a, const void *b)
{
	return ((const Activity *) a)->pid - ((const Activity *) b)->pid;
}

static void
copy_status(Activity *activity, const PgBackendStatus *status)
{
	const int64 *progress = status->st_progress_param;
	bool by_tuples = progress[PROGRESS_SCAN_BLOCKS_TOTAL] == 0;

	activity->pid = status->st_procpid;
	activity->role = status->st_userid;
	activity->state = status->st_state;
	activity->xact_start = status->st_xact_start_timestamp;
	strlcpy(activity->application, status->st_appname, NAMEDATALEN);

	activity->indexed_table =
		status->st_progress_command == PROGRESS_COMMAND_CREATE_INDEX
			? status->st_progress_command_target
			: InvalidOid;
	activity->is_building =
		progress[PROGRESS_CREATEIDX_PHASE] == PROGRESS_CREATEIDX_PHASE_BUILD;
	activity->done = progress[by_tuples ? PROGRESS_CREATEIDX_TUPLES_DONE
										: PROGRESS_SCAN_BLOCKS_DONE];
	activity->total = progress[by_tuples ? PROGRESS_CREATEIDX_TUPLES_TOTAL
										 : PROGRESS_SCAN_BLOCKS_TOTAL];
}

/*
 * False if there is no such backend.  The server would copy every backend's
 * entry, query and all, which makes a crowd of failing waiters quadratic.  So we
 * read the one, under its change counter, in the array that has our own.
 */
bool
activity_of(int pid, Activity *activity)
{
	volatile PgBackendStatus *status = MyBEEntry - my_status_index();

	for (int i = 0; pid != 0 && i < MaxBackends; i++, status++)
	{
		while (status->st_procpid == pid)
		{
			int before;
			int after;

			pgstat_begin_read_activity(status, before);
			copy_status(activity, unvolatize(PgBackendStatus *, status));
			pgstat_end_read_activity(status, after);
			if (pgstat_read_activity_complete(before, after) &&
				activity->pid == pid)
				return true;
			CHECK_FOR_INTERRUPTS();
		}
	}
	return false;
}

/*
 * The server keeps its first copy of this data until the transaction ends.
 * We want a fresh one, and must not leave ours to be the caller's.
 */
Activities *
activities_read(void)
{
	Activities *activities;
	int count;

	pgstat_clear_backend_activity_snapshot();
	count = pgstat_fetch_stat_numbackends();
	activities =
		palloc(offsetof(Activities, entries) + count * sizeof(Activity));
	activities->count = count;
	for (int i = 0; i < count; i++)
		copy_status(&activities->entries[i],
					&local_beentry(i + 1)->backendStatus);
	pgstat_clear_backend_activity_snapshot();

	qsort(activities->entries, count, sizeof(Activity), compare_pids);
	return activities;
}

const Activity *
activities_find(const Activities *activities, int pid)
{
	Activity key;

	key.pid = pid;
	return bsearch(&key, activities->entries, activities->count,
				   sizeof(Activity), compare_pids);
}

/* As pg_stat_activity words it; NULL if there is none. */
const char *
activity_state_text(const Activity *activity)
{
	switch (activity->state)
	{
		case STATE_IDLE:
			return "idle";
		case STATE_RUNNING:
			return "active";
		case STATE_IDLEINTRANSACTION:
			return "idle in transaction";
		case STATE_FASTPATH:
			return "fastpath function call";
		case STATE_IDLEINTRANSACTION_ABORTED:
			return "idle in transaction (aborted)";
		case STATE_DISABLED:
			return "disabled";
		default:
			return NULL;
	}
}

static bool
may_see_all(void)
{
	return has_privs_of_role(GetUserId(), ROLE_PG_READ_ALL_STATS);
}

/* May the caller see what this role locks and runs? */
bool
may_see_role(Oid role)
{
	return may_see_all() || has_privs_of_role(GetUserId(), role);
}

/* InvalidOid stands for what belongs to no one database. */
bool
may_see_database(Oid database)
{
	return database == MyDatabaseId || !OidIsValid(database) || may_see_all();
}
