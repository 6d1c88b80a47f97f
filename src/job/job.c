/*
 * job.c
 *	  From a job to its table and its object, and back.
 *
 * A job knows its object twice over.  By OID, which no rename changes; but that
 * holds only in the database where it was seen, the job's origin.  And by names
 * and a definition, for after a dump or pg_upgrade, which both leave out an
 * invalid index.  follow.c keeps the second in step with the first.
 *
 * A job's row is written by the transaction that leaves its object unfinished,
 * and deleted by the one that finishes it.  How far it has come is not stored,
 * but read from the catalogs, so no crash can make the two disagree.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/namespace.h"
#include "miscadmin.h"
#include "storage/procarray.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/plancache.h"
#include "utils/syscache.h"
#include "utils/varlena.h"

#include "base/compat.h"
#include "base/key.h"
#include "job/failure.h"
#include "job/follow.h"
#include "job/job.h"
#include "server/transaction.h"
#include "state/config.h"
#include "state/runlog.h"

static const JobKind *const kinds[] = {&index_job, &constraint_job,
									   &retired_index_job, &index_ahead_job,
									   &constraint_ahead_job};

/* This connection's transactions that have queued jobs, without their epoch. */
static List *own_xids;

/* A standby has the same origin, as it has the same OIDs. */
static char *
this_origin(void)
{
	return psprintf(UINT64_FORMAT "/%u", GetSystemIdentifier(), MyDatabaseId);
}

bool
job_is_at_origin(const Job *job)
{
	return job->origin != NULL && strcmp(job->origin, this_origin()) == 0;
}

/* Make this database the job's origin, going by the name of its table. */
void
job_find_table(Job *job)
{
	List *parts;

	job->origin = this_origin();
	job->xid = 0;
	job->relid = job->object = InvalidOid;
	if (SplitIdentifierString(pstrdup(job->table_name), '.', &parts) &&
		list_length(parts) == 2)
		job->relid =
			get_relname_relid(lsecond(parts),
							  get_namespace_oid(linitial(parts), true));
}

/* Bring the job's JOB_PLACE and all that is not stored up to date. */
Finding
job_find(Job *job)
{
	for (int i = 0; i < (int) lengthof(kinds); i++)
	{
		if (strcmp(kinds[i]->name, job->kind_name) == 0)
			job->kind = kinds[i];
	}
	if (!job_is_at_origin(job) || !OidIsValid(job->relid))
		job_find_table(job);

	job->found = InvalidOid;
	if (job->kind == NULL || !OidIsValid(job->relid))
		return job->finding = OBJECT_MISSING;
	if (!SearchSysCacheExists1(RELOID, ObjectIdGetDatum(job->relid)))
		return job->finding = OBJECT_FINISHED;
	return job->finding = job->kind->find(job);
}

/* All Jobs, the oldest first, each after job_find. */
List *
jobs_find_all(void)
{
	Relation store = job_store_open(AccessShareLock);
	List *jobs = NIL;
	ListCell *cell;

	if (store == NULL)
		return NIL;
	jobs = jobs_read(store);
	table_close(store, AccessShareLock);
	foreach(cell, jobs)
		(void) job_find(lfirst(cell));
	return jobs;
}

/* Set a job's names from the catalogs, and return the columns that changed. */
uint32
job_describe(Job *job)
{
	Job before = *job;

	job->table_name = relation_qualified_name(job->relid);
	if (job->finding != OBJECT_MISSING && job->kind->describe != NULL)
		job->kind->describe(job);

#define CHANGED(field, column)                                                 \
	(strcmp(before.field, job->field) != 0 ? COLUMN_BIT(column) : 0)
	return CHANGED(table_name, JOB_TABLE_NAME) | CHANGED(name, JOB_NAME) |
		   CHANGED(definition, JOB_DEFINITION) | CHANGED(extras, JOB_EXTRAS);
}

/* A job of this transaction, which is yet to be queued. */
Job *
job_new(const JobKind *kind, Oid table, Oid object)
{
	Job *job = palloc(sizeof(Job));

	*job = (Job){.id = *DatumGetUUIDP(OidFunctionCall0(F_GEN_RANDOM_UUID)),
				 .queued_at = GetCurrentTransactionStartTimestamp(),
				 .guard = config_guard(),
				 .relid = table,
				 .object = object,
				 .xid = U64FromFullTransactionId(GetTopFullTransactionId()),
				 .kind_name = pstrdup(kind->name),
				 .table_name = "",
				 .name = "",
				 .definition = "",
				 .extras = "",
				 .search_path = "pg_temp",
				 .origin = this_origin(),
				 .kind = kind,
				 .finding = OBJECT_PENDING,
				 .found = object};
	(void) job_describe(job);
	return job;
}

/* The caller has made sure of a worker. */
void
job_queue(Job *job)
{
	Relation store = job_store_open(RowExclusiveLock);

	job_insert(store, job);
	table_close(store, NoLock);
	follow_enable();
	jobs_note_own();
	if (!config_ddl_background)
		runlog_note_job();
}

/*
 * Tie an index to the store, so that DROP EXTENSION cannot leave it behind: that
 * drops the index too or, with DEPENDENCY_NORMAL, does so only under CASCADE.
 */
void
job_pin_index(Oid index, DependencyType type)
{
	recordDependencyOn(&(ObjectAddress){RelationRelationId, index},
					   &(ObjectAddress){RelationRelationId, job_store_oid()},
					   type);
	CommandCounterIncrement();
}

void
job_end(Relation store, const Job *job)
{
	deleteDependencyRecordsForSpecific(RelationRelationId, job->found,
									   DEPENDENCY_NORMAL, RelationRelationId,
									   RelationGetRelid(store));
	job_forget_error(job);
	job_delete(store, job);
}

/* Functions of a job from release 1.1 may depend on its migration's search_path. */
Identity
job_become_owner(const Job *job)
{
	Identity before = become_owner(job->relid);

	setting_override("search_path", job->search_path);
	return before;
}

/* Is the transaction that queued it still open?  Then it is nobody else's affair. */
bool
job_is_in_transaction(const Job *job)
{
	uint64 next = U64FromFullTransactionId(ReadNextFullTransactionId());

	return job->xid != 0 && next - job->xid < PG_INT32_MAX &&
		   !RecoveryInProgress() &&
		   TransactionIdIsInProgress((TransactionId) job->xid);
}

/* The job that must get further before this one can; itself if there is none. */
const Job *
job_leader(const Job *job, List *jobs)
{
	ListCell *cell;

	if (job->kind == NULL || job->kind->follows == NULL ||
		job->finding == OBJECT_FINISHED)
		return job;
	foreach(cell, jobs)
	{
		const Job *other = lfirst(cell);

		if (other != job && other->finding != OBJECT_FINISHED &&
			job->kind->follows(job, other))
			return job_leader(other, jobs);
	}
	return job;
}

/* Is there something to do for it now?  A failed one may have space to free. */
bool
job_is_due(const Job *job, List *jobs)
{
	if (job->kind == NULL || job_is_in_transaction(job))
		return false;
	if (job->finding == OBJECT_FINISHED)
		return true;
	if (job->finding == OBJECT_BUILT)
		return index_can_serve_all(job->found);
	if (job->error != NULL)
		return job->finding == OBJECT_PENDING && job->kind->give_up != NULL &&
			   get_rel_relkind(job->found) == RELKIND_INDEX;
	return job_leader(job, jobs) == job;
}

/* The advisory lock of whoever does the jobs of its table. */
LOCKTAG
job_lock_tag(const Job *job)
{
	return tag_from_key(
		name_key(&(LockName){utf8_from_cstring(SCOPE_LANE),
							 utf8_from_cstring(psprintf("%u", job->relid))}));
}

/* For messages: index "orders_day" on "public.orders" */
char *
job_quoted(const Job *job)
{
	return psprintf("%s %s on %s",
					job->kind != NULL ? job->kind->noun : "object",
					id_quoted(utf8_from_server_cstring(job->name)),
					id_quoted(utf8_from_server_cstring(job->table_name)));
}

void
jobs_note_own(void)
{
	MemoryContext context = MemoryContextSwitchTo(TopMemoryContext);

	own_xids = list_append_unique_oid(own_xids, GetTopTransactionId());
	MemoryContextSwitchTo(context);

	/* Whether a query needs a job is seen as it is planned. */
	ResetPlanCache();
}

/* May any job of this connection be left? */
bool
jobs_have_own(void)
{
	return own_xids != NIL;
}

bool
job_is_own(const Job *job)
{
	return job->xid != 0 && list_member_oid(own_xids, (TransactionId) job->xid);
}

/* Forget our earlier transactions unless one of these jobs is theirs. */
void
jobs_forget_own(List *remaining)
{
	TransactionId current = GetTopTransactionIdIfAny();
	ListCell *cell;

	foreach(cell, remaining)
	{
		if (job_is_own(lfirst(cell)))
			return;
	}
	foreach(cell, own_xids)
	{
		if (lfirst_oid(cell) != current)
			own_xids = foreach_delete_current(own_xids, cell);
	}
}
