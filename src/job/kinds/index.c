/*
 * index.c
 *	  The job that builds an index after its transaction has committed.
 *
 * An index that is not unique changes no result, so queries can do without it for
 * a while.  The job lasts until even the oldest snapshot may use it.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "catalog/partition.h"
#include "commands/comment.h"
#include "commands/defrem.h"
#include "commands/tablespace.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "tcop/tcopprot.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "job/job.h"
#include "job/worker.h"
#include "pace/slow.h"
#include "plan/traits.h"
#include "server/build.h"
#include "server/stepaside.h"
#include "server/transaction.h"

enum
{
	STAGE_RESET,
	STAGE_FILL,
	STAGE_CATCH_UP,
	STAGE_FINISH
};

static bool
is_partitioned(Oid index)
{
	return get_rel_relkind(index) == RELKIND_PARTITIONED_INDEX;
}

/* These two are for an index that is INDEX_VALID_FOR_NEW. */
bool
index_serves_new_queries(Oid index)
{
	return TransactionIdPrecedes(index_state_xid(index),
								 GetLatestSnapshot()->xmin);
}

/* A worker's own snapshot reads no user's table. */
bool
index_can_serve_all(Oid index)
{
	return outwait_snapshots(index_state_xid(index), 0) &&
		   (am_job_worker ||
			TransactionIdPrecedes(index_state_xid(index), TransactionXmin));
}

/* The name serves at the origin too, since a change of type makes an index anew. */
static Finding
find(Job *job)
{
	Oid index = job->object;

	if (IndexGetRelation(index, true) != job->relid)
		index = get_relname_relid(job->name, get_rel_namespace(job->relid));
	if (IndexGetRelation(index, true) != job->relid)
		return OidIsValid(job->object) ? OBJECT_FINISHED : OBJECT_MISSING;

	job->found = job->object = index;
	switch (index_state(index))
	{
		case INDEX_VALID:
			return OBJECT_FINISHED;
		case INDEX_VALID_FOR_NEW:
			return OBJECT_BUILT;
		default:
			return OBJECT_PENDING;
	}
}

static bool
advance(Job *job, Stage *stage)
{
	Oid index = job->found;
	IndexState state = INDEX_VALID;
	Identity before;

	if (job->finding == OBJECT_BUILT && !index_can_serve_all(index))
		return true;
	if (index_expressions(index, true) == NIL)
		stepaside_for_build();

	if (stage->number == STAGE_FILL || stage->number == STAGE_CATCH_UP)
		outwait_lockers(job->relid, ShareLock, worker_add);
	else if (stage->number == STAGE_FINISH &&
			 !outwait_snapshots(stage->snapshot_limit, SNAPSHOT_PATIENCE))
		state = INDEX_VALID_FOR_NEW;

	PushActiveSnapshot(GetTransactionSnapshot());
	before = job_become_owner(job);
	if (is_partitioned(index))
		index_validate_parents(index);
	else if (job->finding == OBJECT_BUILT || stage->number == STAGE_FINISH)
		index_set_state(index, state);
	else if (stage->number == STAGE_RESET)
	{
		index_announce(job->relid);
		index_set_state(index, INDEX_UNREADY);
	}
	else if (stage->number == STAGE_FILL)
	{
		stage->is_filling = true;
		index_fill(index);
		stage->is_filling = false;
		index_set_state(index, INDEX_READY);
	}
	else
		stage->snapshot_limit = index_catch_up(index);
	end_as_owner(before);
	PopActiveSnapshot();

	return is_partitioned(index) || index_state(index) > INDEX_READY;
}

/* As REINDEX INDEX, which blocks the table's writers. */
static void
finish_now(Job *job)
{
	Identity before = job_become_owner(job);

	if (is_partitioned(job->found))
		index_validate_parents(job->found);
	else
		rebuild_index(job->found, get_rel_persistence(job->found),
					  &(ReindexParams){0});
	end_as_owner(before);
	CommandCounterIncrement();
}

static bool
is_needed(const Job *job, const Needs *needs)
{
	if (!needs_cover_table(needs, job->relid))
		return false;
	if (job->finding == OBJECT_BUILT)
		return needs->needs & NEED_HISTORY;
	if (needs->needs & NEED_BUILT)
		return needs_cover_index(needs, job->found);
	return (needs->needs & NEED_STATISTICS) &&
		   index_expressions(job->found, false) != NIL;
}

static void
append_statistics(StringInfo extras, Oid index, const char *name)
{
	HeapTuple row;

	for (int column = 1;
		 HeapTupleIsValid(row = SearchSysCacheAttNum(index, column)); column++)
	{
		bool isnull;
		int16 target = DatumGetInt16(
			SysCacheGetAttr(ATTNUM, row, Anum_pg_attribute_attstattarget,
							&isnull));

		if (!isnull && target >= 0)
			appendStringInfo(
				extras, "ALTER INDEX %s ALTER COLUMN %d SET STATISTICS %d;\n",
				name, column, target);
		ReleaseSysCache(row);
	}
}

/* The extras are what a dump has for a valid index, beside its CREATE INDEX. */
static void
describe(Job *job)
{
	Oid index = job->found;
	const char *name = relation_qualified_name(index);
	const char *comment = GetComment(index, RelationRelationId, 0);
	Oid tablespace = get_rel_tablespace(index);
	StringInfo extras = makeStringInfo();

	if (OidIsValid(tablespace))
		appendStringInfo(extras, "ALTER INDEX %s SET TABLESPACE %s;\n", name,
						 quote_identifier(get_tablespace_name(tablespace)));
	append_statistics(extras, index, name);
	if (comment != NULL)
		appendStringInfo(extras, "COMMENT ON INDEX %s IS %s;\n", name,
						 quote_literal_cstr(comment));
	if (get_rel_relispartition(index))
		appendStringInfo(extras, "ALTER INDEX %s ATTACH PARTITION %s;\n",
						 relation_qualified_name(
							 get_partition_parent(index, true)),
						 name);

	job->name = get_rel_name(index);
	job->definition = index_definition(index);
	job->extras = extras->data;
}

static void
restore(Job *job)
{
	Identity before;
	ListCell *cell;

	/* Let nothing through but the kinds of statement that describe writes. */
	foreach(cell, pg_parse_query(job->extras))
	{
		const Node *node = lfirst_node(RawStmt, cell)->stmt;

		if (!IsA(node, CommentStmt) &&
			!(IsA(node, AlterTableStmt) &&
			  ((const AlterTableStmt *) node)->objtype == OBJECT_INDEX))
			ereport(ERROR, errcode(ERRCODE_INVALID_OBJECT_DEFINITION),
					errmsg(
						"the job's definition is not that of a plain index"));
	}

	job->object = index_create_unbuilt(job->relid, job->definition, job->name,
									   InvalidOid, false);
	job_pin_index(job->object, DEPENDENCY_NORMAL);

	before = job_become_owner(job);
	SPI_connect();
	SPI_execute(job->extras, false, 0);
	SPI_finish();
	end_as_owner(before);
}

/* The job keeps the definition, and another job drops the index. */
static void
give_up(Job *job)
{
	Job *removal;

	if (get_rel_relispartition(job->found))
	{
		Relation index = index_open(job->found, ShareUpdateExclusiveLock);

		IndexSetParentIndex(index, InvalidOid);
		index_close(index, NoLock);
	}
	removal = index_retire(job->found);
	removal->xid = job->xid;
	removal->guard = job->guard;
	removal->background = job->background;
	index_set_state(job->found, INDEX_DEAD);
	job_queue(removal);
	job->object = InvalidOid;
}

/* A partitioned index is valid once all its parts are. */
static bool
follows(const Job *job, const Job *other)
{
	return other->kind == &index_job && other->finding < OBJECT_BUILT &&
		   is_partitioned(job->found) && get_rel_relispartition(other->relid) &&
		   list_member_oid(get_partition_ancestors(other->relid), job->relid);
}

const JobKind index_job = {"index", "index",	"building", find,
						   advance, finish_now, is_needed,	describe,
						   restore, give_up,	follows};
