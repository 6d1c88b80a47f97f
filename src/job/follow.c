/*
 * follow.c
 *	  Keeping jobs true to their objects, and to their owners.
 *
 * Any connection can rename or drop what is pending, even one that has not loaded
 * the library, and a dump taken next must have the job as it then is.  So event
 * triggers follow DDL.  They are enabled only while there are jobs, since they
 * make that DDL depend on the library.
 *
 * A job is run with the rights of its table's owner.  So a trigger lets only
 * those write one who have these rights, a restore included.
 *
 * Locking: whoever queues a job locks the store for writing before it looks at
 * the event triggers, and they are disabled only while nobody has that lock.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_event_trigger.h"
#include "commands/event_trigger.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/inval.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "job/failure.h"
#include "job/follow.h"
#include "job/job.h"
#include "job/worker.h"
#include "server/lockmgr.h"
#include "server/replicated.h"

/* If a superuser has dropped it, so be it. */
static bool
is_as_wanted(Oid trigger, char firing)
{
	HeapTuple row =
		SearchSysCacheCopy1(EVENTTRIGGEROID, ObjectIdGetDatum(trigger));

	return row == NULL ||
		   ((Form_pg_event_trigger) GETSTRUCT(row))->evtenabled == firing;
}

static void
set_firing(char firing)
{
	char *const names[] = {"coord_ddl_jobs_before", "coord_ddl_jobs_after"};

	for (int i = 0; i < (int) lengthof(names); i++)
	{
		Oid trigger = get_event_trigger_oid(names[i], true);
		LockRef lock = {.mode = ShareUpdateExclusiveLock};
		Oid user;
		int context;

		/* If another is enabling it and rolls back, our worker will do so. */
		SET_LOCKTAG_OBJECT(lock.tag, MyDatabaseId, EventTriggerRelationId,
						   trigger, 0);
		if (is_as_wanted(trigger, firing) || !lockmgr_try(&lock))
			continue;
		AcceptInvalidationMessages();
		GetUserIdAndSecContext(&user, &context);
		SetUserIdAndSecContext(BOOTSTRAP_SUPERUSERID,
							   context | SECURITY_LOCAL_USERID_CHANGE);
		AlterEventTrigger(
			&(AlterEventTrigStmt){T_AlterEventTrigStmt, names[i], firing});
		SetUserIdAndSecContext(user, context);
		CommandCounterIncrement();
	}
}

void
follow_enable(void)
{
	set_firing(TRIGGER_FIRES_ALWAYS);
}

bool
follow_is_enabled(void)
{
	return !is_as_wanted(get_event_trigger_oid("coord_ddl_jobs_after", true),
						 TRIGGER_DISABLED);
}

void
follow_disable_if_idle(void)
{
	Oid store = job_store_oid();

	PushActiveSnapshot(GetTransactionSnapshot());
	if (OidIsValid(store) && ConditionalLockRelationOid(store, ShareLock) &&
		jobs_find_all() == NIL)
		set_firing(TRIGGER_DISABLED);
	PopActiveSnapshot();
}

static void
follow(Relation store, Job *job)
{
	Job before = *job;
	uint32 changed;

	if (job_find(job) == OBJECT_FINISHED)
	{
		/* A restore may have yet to make an index that is to be dropped. */
		if (job->kind->describe != NULL && worker_engage())
			job_end(store, job);
		return;
	}

	/*
	 * Whoever has the table locked will follow, if that DDL concerns the job.
	 * But a schema is renamed without that lock, and the name of the table
	 * decides whose rights the job has after a restore.
	 */
	if (!ConditionalLockRelationOid(job->relid, AccessShareLock))
		job->finding = OBJECT_MISSING;
	changed = job_describe(job);
	if (!job_is_at_origin(&before) || before.object != job->object)
		changed |= JOB_PLACE;
	(void) job_update(store, job, changed, true);
}

/*
 * Before a statement, the jobs that know only names find their objects.  After
 * it, jobs take up new names: all, or those whose relations it has locked.
 */
void
jobs_follow(bool after_statement, bool all)
{
	const LOCKMASK ddl_modes = ~(LOCKBIT_ON(ShareUpdateExclusiveLock) - 1);
	Relation store = job_store_try_open();
	ListCell *cell;

	if (store == NULL)
		return;
	foreach(cell, jobs_read(store))
	{
		Job *job = lfirst(cell);
		Job probe = *job;

		if (job_is_at_origin(job) &&
			!(after_statement && (all || ((relation_locks(job->relid) |
										   relation_locks(job->object)) &
										  ddl_modes))))
			continue;
		(void) job_find(&probe);
		if (probe.kind != NULL && OidIsValid(probe.relid))
			follow(store, job);
	}
	table_close(store, AccessShareLock);
}

/* pg_dump is about to lock these RangeVars.  It leaves out an invalid index. */
void
jobs_warn_of_dump(List *names)
{
	ListCell *cell;
	ListCell *name;

	foreach(cell, FirstSnapshotSet ? jobs_find_all() : NIL)
	{
		const Job *job = lfirst(cell);

		foreach(name, job->kind == &index_job && job->finding < OBJECT_BUILT
						  ? names
						  : NIL)
		{
			if (relation_find(lfirst(name)) == job->relid)
				ereport(
					WARNING, errcode(ERRCODE_WARNING),
					errmsg("%s is not yet built", job_quoted(job)),
					errdetail("A dump has it only if it has the rows of %s.",
							  JOB_STORE));
		}
	}
}

static void
check_rights(Job *job)
{
	(void) job_find(job);
	if (get_rel_name(job->relid) != NULL &&
		!owns_table(job->relid, GetUserId()))
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("permission denied for the job of %s", job_quoted(job)),
				errdetail(
					"Only the table's owner may make or change its jobs."));
}

/* A test cleaner, for one, empties the store without knowing what it holds. */
static void
check_removal(Job *job)
{
	bool replicated = write_is_replicated();

	if (!replicated)
		check_rights(job);
	if (job_find(job) == OBJECT_PENDING)
		ereport(replicated ? WARNING : ERROR, errcode(ERRCODE_OBJECT_IN_USE),
				errmsg("%s would stay unfinished without its job",
					   job_quoted(job)),
				errhint("CALL coord_ddl_finish() first, or drop the %s.",
						job->kind != NULL ? job->kind->noun : "object"));
	job_forget_error(job);

	/* Other jobs may have stood back for this one. */
	(void) worker_engage();
}

/* The writer's word for the OIDs counts for nothing. */
static HeapTuple
admit(Relation store, HeapTuple row)
{
	Job *job = job_from_row(store, row);

	job_find_table(job);
	if (!OidIsValid(job->relid))
	{
		ereport(WARNING, errcode(ERRCODE_UNDEFINED_TABLE),
				errmsg("skipping the job of %s, because there is no such table",
					   job_quoted(job)));
		return NULL;
	}
	check_rights(job);
	job_hide_error(job);
	job->object = InvalidOid;
	job->pid = 0;
	follow_enable();
	return job_changed_row(store, row, job,
						   JOB_PLACE | JOB_FAILURE | COLUMN_BIT(JOB_PID));
}

PG_FUNCTION_INFO_V1(dbcoord_ddl_job_changed);
Datum
dbcoord_ddl_job_changed(PG_FUNCTION_ARGS)
{
	TriggerData *data = (TriggerData *) fcinfo->context;
	Relation store;
	HeapTuple row;
	ListCell *cell;
	bool own = job_store_is_writing;

	if (!CALLED_AS_TRIGGER(fcinfo))
		ereport(ERROR, errcode(ERRCODE_E_R_I_E_TRIGGER_PROTOCOL_VIOLATED),
				errmsg("coord_ddl_job_changed must be called as a trigger"));
	store = data->tg_relation;
	row = TRIGGER_FIRED_BY_UPDATE(data->tg_event) ? data->tg_newtuple
												  : data->tg_trigtuple;
	job_store_is_writing = false;
	if (own)
		return PointerGetDatum(row);

	/* DDL is not replicated, so a publisher's jobs mean nothing here. */
	if (write_is_replicated() && (row != NULL || !OidIsValid(job_store_oid())))
		return PointerGetDatum(NULL);
	job_store_require();

	if (TRIGGER_FIRED_BY_TRUNCATE(data->tg_event))
	{
		foreach(cell, jobs_read(store))
			check_removal(lfirst(cell));
		return PointerGetDatum(NULL);
	}
	if (TRIGGER_FIRED_BY_DELETE(data->tg_event))
	{
		check_removal(job_from_row(store, row));
		return PointerGetDatum(row);
	}
	if (TRIGGER_FIRED_BY_UPDATE(data->tg_event))
		check_rights(job_from_row(store, data->tg_trigtuple));
	return PointerGetDatum(admit(store, row));
}
