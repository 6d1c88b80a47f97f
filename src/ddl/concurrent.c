/*
 * concurrent.c
 *	  Statements with CONCURRENTLY, under pacing.
 *
 * They wait for older transactions but stall nobody, and they commit as they go.
 * So lock_timeout only does harm, and does not apply.  One that fails anyway
 * leaves an invalid index or a half-detached partition, which its next run would
 * skip, trip over or add to.  That run therefore first clears up.
 *
 * An invalid index is dropped, never rebuilt: the statement may have been
 * changed since, and a rebuild that fails leaves one more.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/partition.h"
#include "catalog/pg_inherits.h"
#include "commands/defrem.h"
#include "commands/tablecmds.h"
#include "common/string.h"
#include "miscadmin.h"
#include "parser/parse_target.h"
#include "storage/lmgr.h"

#include "base/compat.h"
#include "base/name.h"
#include "ddl/concurrent.h"
#include "pace/watch.h"
#include "job/job.h"
#include "job/worker.h"
#include "pace/pace.h"
#include "server/build.h"
#include "server/alarm.h"
#include "server/leftover.h"
#include "server/relation.h"
#include "server/timeouts.h"
#include "state/config.h"
#include "state/duty.h"

/* Where the statement must fail, it is left to say so. */
static bool
can_run(const UtilityCall *call)
{
	return !XactReadOnly &&
		   !IsInTransactionBlock(call->context == PROCESS_UTILITY_TOPLEVEL);
}

/* The length of a name without the number that made it unique. */
static int
unnumbered_length(const char *name)
{
	int length = (int) strlen(name);

	while (length > 0 && isdigit((unsigned char) name[length - 1]))
		length--;
	return length;
}

/* REINDEX CONCURRENTLY gives these names to the new index and to the old. */
static bool
is_reindex_name(const char *name)
{
	const char *stem = pnstrdup(name, unnumbered_length(name));

	return pg_str_endswith(stem, "_ccnew") || pg_str_endswith(stem, "_ccold");
}

/* A column's part of an index's generated name.  A repeated one is numbered. */
static Node *
column_name(const IndexElem *column, List *earlier)
{
	char *base =
		column->name != NULL ? column->name : FigureIndexColname(column->expr);
	char *name = base = base != NULL ? base : "expr";

	for (int i = 1; list_member(earlier, makeString(name)); i++)
		name = psprintf("%s%d", base, i);
	return (Node *) makeString(name);
}

/* Could CREATE INDEX have made up this name? */
static bool
is_generated_name(const IndexStmt *statement, Oid table, const char *name)
{
	List *columns = NIL;
	StringInfoData joined;
	ListCell *cell;

	initStringInfo(&joined);
	foreach(cell, list_concat_copy(statement->indexParams,
								   statement->indexIncludingParams))
	{
		columns = lappend(columns, column_name(lfirst(cell), columns));
		if (joined.len < NAMEDATALEN)
			appendStringInfo(&joined, "%s%s", joined.len > 0 ? "_" : "",
							 strVal(llast(columns)));
	}
	return strcmp(name,
				  makeObjectName(get_rel_name(table), joined.data,
								 psprintf("idx%s", name + unnumbered_length(
															  name)))) == 0;
}

static void
announce_leftover(Oid index, const char *name)
{
	const char *quoted = id_quoted(utf8_from_server_cstring(name));

	if (get_rel_relispartition(index))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("index %s exists but is invalid", quoted),
			errdetail(
				"It is attached to a partitioned index, so it cannot be dropped."),
			errhint("Rebuild it with REINDEX INDEX CONCURRENTLY."));
	ereport(
		NOTICE,
		is_reindex_name(name)
			? errmsg(
				  "dropping index %s, which an interrupted rebuild left behind",
				  quoted)
			: errmsg("index %s exists but is invalid, rebuilding it", quoted));
}

static void
drop_leftover(Oid index, const char *name)
{
	announce_leftover(index, name);
	drop_abandoned_index(index);
}

/*
 * The name of an invalid index.  NULL if it is gone, if a job is to build or drop it,
 * or if it is a partitioned one, which is invalid until all its parts are valid.
 */
static char *
leftover_name(Oid index)
{
	ListCell *cell;

	foreach(cell, jobs_find_all())
	{
		if (((Job *) lfirst(cell))->found == index)
			return NULL;
	}
	return get_rel_relkind(index) == RELKIND_INDEX ? get_rel_name(index) : NULL;
}

/* Drop one leftover of a CREATE INDEX, or return false with its table locked. */
static bool
clear_for_create(const IndexStmt *statement)
{
	Oid table = RangeVarGetRelidExtended(statement->relation, NoLock, 0,
										 RangeVarCallbackOwnsRelation, NULL);
	ListCell *cell;

	/* After the wait, the name may mean another table. */
	outwait_builders(table);
	table =
		RangeVarGetRelidExtended(statement->relation, ShareUpdateExclusiveLock,
								 0, RangeVarCallbackOwnsRelation, NULL);

	foreach(cell, invalid_indexes())
	{
		Oid index = lfirst_oid(cell);
		const char *name = IndexGetRelation(index, true) == table
							   ? leftover_name(index)
							   : NULL;

		if (name != NULL &&
			(is_reindex_name(name) ||
			 (statement->idxname != NULL
				  ? strcmp(name, statement->idxname) == 0
				  : is_generated_name(statement, table, name))) &&
			index_is_abandoned(index))
		{
			drop_leftover(index, name);
			return true;
		}
	}
	return false;
}

/* The invalid index that CREATE INDEX IF NOT EXISTS would accept, or InvalidOid. */
static Oid
accepted_leftover(const IndexStmt *statement)
{
	Oid table = relation_find(statement->relation);
	Oid index = get_relname_relid(statement->idxname, get_rel_namespace(table));

	return OidIsValid(table) && IndexGetRelation(index, true) == table &&
				   owns_table(table, GetUserId()) &&
				   index_state(index) <= INDEX_READY &&
				   leftover_name(index) != NULL
			   ? index
			   : InvalidOid;
}

/* Paced work.  A retired index leaves the table unblocked, for its successor. */
static bool
clear_in_transaction(void *arg)
{
	const IndexStmt *statement = arg;
	Oid index;

	(void) RangeVarGetRelid(statement->relation, ShareUpdateExclusiveLock,
							false);
	index = accepted_leftover(statement);
	if (!OidIsValid(index) || !index_is_abandoned(index))
		return true;

	announce_leftover(index, statement->idxname);
	if (ddl_goes_online() && OidIsValid(job_store_oid()) && worker_engage())
		job_queue(index_retire(index));
	else
		performDeletion(&(ObjectAddress){RelationRelationId, index},
						DROP_RESTRICT, PERFORM_DELETION_INTERNAL);
	CommandCounterIncrement();
	return true;
}

/* A failed build may also be tried again without CONCURRENTLY. */
void
leftover_clear_for_index(const UtilityCall *call)
{
	IndexStmt *statement = (IndexStmt *) call->statement->utilityStmt;

	if (IsA(statement, IndexStmt) && statement->if_not_exists &&
		!XactReadOnly && OidIsValid(accepted_leftover(statement)))
		pace_run(clear_in_transaction, statement, true, timeouts_lock());
}

static bool
reindexes_table(const ReindexStmt *statement, Oid table)
{
	Oid named;

	if (statement->kind == REINDEX_OBJECT_SCHEMA)
		return get_rel_namespace(table) ==
			   LookupNamespaceNoError(statement->name);
	if (statement->relation == NULL)
		return statement->kind == REINDEX_OBJECT_DATABASE;

	named = relation_find(statement->relation);
	if (statement->kind == REINDEX_OBJECT_INDEX)
		named = IndexGetRelation(named, true);
	return table == table_for_toast(named) ||
		   (get_rel_relispartition(table) &&
			list_member_oid(get_partition_ancestors(table), named));
}

static bool
is_allowed(const ReindexStmt *statement, Oid table)
{
	if (statement->kind == REINDEX_OBJECT_SCHEMA &&
		owns_schema(get_rel_namespace(table), GetUserId()))
		return true;
	if (statement->kind == REINDEX_OBJECT_DATABASE &&
		owns_database(MyDatabaseId, GetUserId()))
		return true;
	return may_reindex(table, GetUserId());
}

static void
clear_for_reindex(const ReindexStmt *statement)
{
	/* The list must outlast the commits, and we run in the portal's context. */
	List *indexes = invalid_indexes();
	ListCell *cell;

	foreach(cell, indexes)
	{
		Oid index = lfirst_oid(cell);
		const char *name = leftover_name(index);
		Oid table = table_for_toast(IndexGetRelation(index, true));

		if (name == NULL || !OidIsValid(table) || !is_reindex_name(name) ||
			!reindexes_table(statement, table) ||
			!is_allowed(statement, table) ||
			(statement->relation != NULL &&
			 relation_find(statement->relation) == index))
			continue;

		outwait_builders(table);
		if (index_is_abandoned(index))
			drop_leftover(index, name);
	}
}

/*
 * At its end, a detach queues for the partition, ahead of those who use it by
 * its own name.  Let the transactions end first that it would wait for there.
 */
static void
outwait_readers(const PartitionCmd *detach)
{
	LOCKTAG tag;

	SET_LOCKTAG_RELATION(tag, MyDatabaseId, relation_find(detach->name));
	WaitForLockers(tag, AccessExclusiveLock, false);
}

/* If this is a detach that has been begun, give the statement that ends it. */
static bool
resumes_detach(const UtilityCall *call, UtilityCall *resumed)
{
	const AlterTableStmt *statement =
		(AlterTableStmt *) call->statement->utilityStmt;
	const PartitionCmd *detach =
		statement_concurrent_detach((const Node *) statement);
	Oid partition = detach != NULL ? relation_find(detach->name) : InvalidOid;
	AlterTableCmd *command;

	if (!OidIsValid(partition) || !can_run(call) ||
		!get_rel_relispartition(partition) ||
		!PartitionHasPendingDetach(partition) ||
		get_partition_parent(partition, true) !=
			relation_find(statement->relation))
		return false;

	ereport(NOTICE,
			errmsg("partition %s is half detached, finishing that",
				   id_quoted(utf8_from_server_cstring(detach->name->relname))));
	*resumed = statement_copy(call);
	command =
		linitial(((AlterTableStmt *) resumed->statement->utilityStmt)->cmds);
	command->subtype = AT_DetachPartitionFinalize;
	castNode(PartitionCmd, command->def)->concurrent = false;
	return true;
}

static void
prepare_and_run(const UtilityCall *call)
{
	const Node *node = call->statement->utilityStmt;

	PreventInTransactionBlock(true, CreateCommandName((Node *) node));
	if (IsA(node, IndexStmt))
	{
		while (clear_for_create((const IndexStmt *) node))
			CHECK_FOR_INTERRUPTS();
	}
	else if (IsA(node, ReindexStmt))
		clear_for_reindex((const ReindexStmt *) node);
	else if (IsA(node, AlterTableStmt))
		outwait_readers(statement_concurrent_detach(node));

	utility_run(call);
	forget_own_snapshot();
}

/* An AlarmCheck that never rings. */
static TimestampTz
keep_exempt(void *arg, TimestampTz now)
{
	return now + timeouts_disarm_lock();
}

void
concurrent_run(const UtilityCall *call)
{
	UtilityCall resumed;
	Alarm alarm;

	if (resumes_detach(call, &resumed))
	{
		pace_run(utility_run_copy, &resumed, true, FOREVER);
		return;
	}

	/* Of the concurrent statements, only DETACH and REPACK can block a table. */
	if (!IsA(call->statement->utilityStmt, AlterTableStmt) &&
		!IsA(call->statement->utilityStmt, ClusterStmt))
		watch_pause();
	watch_set_pacing(PACING_CONCURRENT);

	alarm_start(&alarm, GetCurrentTimestamp(), keep_exempt, NULL);
	duty_set(DUTY_CONCURRENT, true);
	PG_TRY();
	{
		if (can_run(call))
			prepare_and_run(call);
		else
			utility_run(call);
	}
	PG_FINALLY();
	{
		watch_set_pacing(PACING_NONE);
		duty_set(DUTY_CONCURRENT, false);
		alarm_stop(&alarm);
	}
	PG_END_TRY();
}
