/*
 * drop.c
 *	  The jobs that drop an index, as DROP INDEX CONCURRENTLY does.
 *
 * A retired index is one that a migration has dropped.  It serves on under a name
 * of ours, until the indexes of the same transaction can take over.
 *
 * Work that is done ahead has such a job too, for its temporary index.  If the
 * statement takes effect, its transaction deletes the job.  Whatever else happens,
 * a crash included, the job is there to remove the index.
 *
 * The index is found by its name, which is made of the job's id.  Its OID is not
 * stored: release 1.1 deletes a job whose OID is that of no constraint.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "commands/tablecmds.h"
#include "storage/lmgr.h"
#include "storage/predicate.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "job/job.h"
#include "job/worker.h"
#include "pace/pace.h"
#include "pace/slow.h"
#include "plan/traits.h"
#include "server/build.h"
#include "server/leftover.h"

char *
job_reserved_name(const Job *job)
{
	char hex[2 * UUID_LEN + 1] = {0};

	hex_encode((const char *) job->id.data, UUID_LEN, hex);
	return psprintf("dbcoord_%s", hex);
}

/* Free an index's name, and those of its parts.  The caller queues the job. */
Job *
index_retire(Oid index)
{
	Job *job =
		job_new(&retired_index_job, IndexGetRelation(index, false), InvalidOid);
	ListCell *cell;

	job->name = get_rel_name(index);
	job->definition = psprintf("DROP INDEX %s", relation_qualified_name(index));
	foreach(cell, relation_family(index))
	{
		Oid part = lfirst_oid(cell);

		RenameRelationInternal(part,
							   part == index
								   ? job_reserved_name(job)
								   : psprintf("%s_%u", job_reserved_name(job),
											  part),
							   true, true);
	}
	CommandCounterIncrement();
	deleteDependencyRecordsForSpecific(RelationRelationId, index,
									   DEPENDENCY_NORMAL, RelationRelationId,
									   job_store_oid());
	job_pin_index(index, DEPENDENCY_NORMAL);
	return job;
}

/* Have writers leave alone an index that no query is using. */
void
index_withdraw(Oid id)
{
	Relation index = index_open(id, ShareUpdateExclusiveLock);

	TransferPredicateLocksToHeapRelation(index);
	index_close(index, NoLock);
	index_empty(id);
	index_set_state(id, INDEX_DEAD);
}

static Finding
find(Job *job)
{
	Oid index = get_relname_relid(job_reserved_name(job),
								  get_rel_namespace(job->relid));

	/* SET SCHEMA leaves a dead index behind. */
	job->found = IndexGetRelation(index, true) == job->relid
					 ? index
					 : dead_index_named(job->relid, job_reserved_name(job));

	/* Work ahead is listed before it has an index, and may need none. */
	return OidIsValid(job->found) ||
				   (job->kind != &retired_index_job && job->pid != 0 &&
					job_is_in_transaction(job))
			   ? OBJECT_PENDING
			   : OBJECT_FINISHED;
}

static void
finish_now(Job *job)
{
	ListCell *cell;

	foreach(cell, relation_family(job->relid))
	{
		if (lfirst_oid(cell) == job->relid ||
			get_rel_relispartition(lfirst_oid(cell)))
			LockRelationOid(lfirst_oid(cell), AccessExclusiveLock);
	}
	performDeletion(&(ObjectAddress){RelationRelationId, job->found},
					DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
	CommandCounterIncrement();
}

static bool
drop_at_once(void *job)
{
	finish_now(job);
	return true;
}

static bool
advance(Job *job, Stage *stage)
{
	IndexState state = index_state(job->found);
	bool partitioned = get_rel_relkind(job->found) == RELKIND_PARTITIONED_INDEX;
	bool had_readers = job->kind == &retired_index_job;

	if (!partitioned &&
		(state == INDEX_DEAD || (state <= INDEX_READY && had_readers)))
		outwait_lockers(job->relid, AccessExclusiveLock, worker_add);

	PushActiveSnapshot(GetTransactionSnapshot());
	if (partitioned) /* the server has no concurrent way for it */
		pace_run(drop_at_once, job, true, JOB_LOCK_TIMEOUT);
	else if (state > INDEX_READY)
		index_set_state(job->found, INDEX_READY);
	else if (state > INDEX_DEAD)
		index_withdraw(job->found);
	else
		index_remove(job->found);
	PopActiveSnapshot();
	return partitioned || state == INDEX_DEAD;
}

/* A partitioned index has a part on each partition. */
static bool
is_on_needed_table(const Job *job, const Needs *needs)
{
	ListCell *cell;

	foreach(cell, relation_family(job->found))
	{
		if (needs_cover_table(needs, IndexGetRelation(lfirst_oid(cell), true)))
			return true;
	}
	return false;
}

/* The server drops no index that a query of this connection is reading. */
static bool
is_being_read(Oid index)
{
	ListCell *cell;

	foreach(cell, relation_family(index))
	{
		if (relation_is_open(lfirst_oid(cell)))
			return true;
	}
	return false;
}

static bool
is_needed(const Job *job, const Needs *needs)
{
	/* Work ahead is left alone until it is withdrawn, or its transaction ends. */
	if (!OidIsValid(job->found) || !is_on_needed_table(job, needs) ||
		(job_is_in_transaction(job) && (job->pid != 0 || !job_is_own(job))))
		return false;

	if (needs->needs & NEED_GONE)
		return needs_cover_index(needs, job->found);
	if (needs->needs & NEED_NO_REFUSAL)
		return index_state(job->found) >= INDEX_READY &&
			   (job->kind != &retired_index_job ||
				index_can_refuse(job->found)) &&
			   !is_being_read(job->found);

	/* The one other relation that it uses is the store, by job_pin_index. */
	return (needs->needs & NEED_NO_USERS) &&
		   list_delete_oid(object_uses(RelationRelationId, job->found,
									   job->relid),
						   RelationRelationId) != NIL;
}

/* A retired index also waits for earlier migrations' indexes on its table. */
static bool
follows(const Job *job, const Job *other)
{
	return other->kind == &index_job &&
		   (other->queued_at == job->queued_at ||
			(other->queued_at < job->queued_at && other->relid == job->relid &&
			 index_state(job->found) > INDEX_READY)) &&
		   !(other->finding == OBJECT_BUILT &&
			 index_serves_new_queries(other->found));
}

const JobKind retired_index_job = {"retired index", "retired index",
								   "dropping",		find,
								   advance,			finish_now,
								   is_needed,		.follows = follows};
const JobKind index_ahead_job = {"index ahead", "index",	"dropping", find,
								 advance,		finish_now, is_needed};
const JobKind constraint_ahead_job = {
	"constraint ahead", "constraint", "dropping", find, advance,
	finish_now,			is_needed};
