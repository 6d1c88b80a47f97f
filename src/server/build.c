/*
 * build.c
 *	  Creating an index now, and building it later.
 *
 * These are the phases of CREATE INDEX CONCURRENTLY, each a call of the server's
 * own routine.  The caller puts them in order:
 *
 * 1. Commit the index as INDEX_UNREADY, and outwait the table's writers.
 * 2. Fill it.  Commit it as INDEX_READY, and outwait the writers again.
 * 3. Catch up, and make it valid.
 *
 * From 2 on the caller holds ShareUpdateExclusiveLock on the table.  An
 * interrupted build starts over, also if the index had become ready: a tool that
 * rewrites the table may skip an invalid index, and leave its entries stale.
 *
 * The index lacks rows that only older snapshots can see.  The server waits for
 * those to end, which can take for ever if they wait for the migration.  We wait
 * a little, and otherwise bar them from the index, by pg_index.indcheckxmin.
 */
#include "postgres.h"

#include "access/amapi.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/index.h"
#include "catalog/indexing.h"
#include "catalog/pg_inherits.h"
#include "catalog/storage.h"
#include "commands/defrem.h"
#include "commands/progress.h"
#include "commands/tablespace.h"
#include "miscadmin.h"
#include "parser/parse_utilcmd.h"
#include "pgstat.h"
#include "storage/lmgr.h"
#include "storage/predicate.h"
#include "storage/procarray.h"
#include "tcop/tcopprot.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "server/build.h"
#include "server/process.h"
#include "server/relation.h"
#include "server/transaction.h"

static const IndexAmRoutine *real_routines;

static HeapTuple
index_row(Oid index)
{
	HeapTuple row = SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(index));

	if (!HeapTupleIsValid(row))
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
				errmsg("index with OID %u does not exist", index));
	return row;
}

static void
update_row(Oid catalog, HeapTuple row, Oid table)
{
	Relation relation = table_open(catalog, RowExclusiveLock);

	CatalogTupleUpdate(relation, &row->t_self, row);
	CacheInvalidateRelcacheByRelid(table);
	table_close(relation, RowExclusiveLock);
	CommandCounterIncrement();
}

IndexState
index_state(Oid index)
{
	HeapTuple row = SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(index));
	Form_pg_index form;

	if (!HeapTupleIsValid(row))
		return INDEX_GONE;
	form = (Form_pg_index) GETSTRUCT(row);
	if (form->indisvalid)
		return form->indcheckxmin ? INDEX_VALID_FOR_NEW : INDEX_VALID;
	if (form->indisready)
		return INDEX_READY;
	return form->indislive ? INDEX_UNREADY : INDEX_DEAD;
}

/* In INDEX_VALID_FOR_NEW, a snapshot may use it if its xmin is above this. */
TransactionId
index_state_xid(Oid index)
{
	HeapTuple row = SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(index));

	/* An index that has just been dropped keeps nobody waiting. */
	return HeapTupleIsValid(row) ? HeapTupleHeaderGetXmin(row->t_data)
								 : FrozenTransactionId;
}

void
index_set_state(Oid index, IndexState state)
{
	HeapTuple row = index_row(index);
	Form_pg_index form = (Form_pg_index) GETSTRUCT(row);

	form->indislive = state >= INDEX_UNREADY;
	form->indisready = state >= INDEX_READY;
	form->indisvalid = state >= INDEX_VALID_FOR_NEW;
	form->indcheckxmin = state == INDEX_VALID_FOR_NEW;
	update_row(IndexRelationId, row, form->indrelid);
}

/* Definitions are written and read as by pg_dump, whatever the settings. */
static void
use_plain_settings(void)
{
	setting_override("search_path", "");
	setting_override("datestyle", "ISO");
	setting_override("intervalstyle", "postgres");
	setting_override("extra_float_digits", "3");
	setting_override("standard_conforming_strings", "on");
	setting_override("default_tablespace", "");
}

char *
index_definition(Oid index)
{
	int level = NewGUCNestLevel();
	Datum definition;

	use_plain_settings();
	definition = DirectFunctionCall1(pg_get_indexdef, ObjectIdGetDatum(index));
	AtEOXact_GUC(true, level);
	return TextDatumGetCString(definition);
}

/*
 * For the object access hook: the relation that has just been entered in the
 * catalogs.  Close it with RelationClose.
 */
Relation
relation_being_created(Oid relid)
{
	Relation relation = RelationIdGetRelation(relid);

	/* This completes its cache entry.  The server is about to do the same. */
	if (relation->rd_rel->relkind == RELKIND_INDEX ||
		relation->rd_rel->relkind == RELKIND_PARTITIONED_INDEX)
		CommandCounterIncrement();
	return relation;
}

/* -1 tells the caller to leave the statistics alone. */
static IndexBuildResult *
build_nothing(Relation table, Relation index, IndexInfo *info)
{
	IndexBuildResult *result = palloc(sizeof(IndexBuildResult));

	index->rd_indam = unconstify(IndexAmRoutine *, real_routines);
	index_set_state(RelationGetRelid(index), INDEX_UNREADY);
	*result = (IndexBuildResult){-1, -1};
	return result;
}

/*
 * Have the coming build of a new index do nothing, and leave it INDEX_UNREADY.
 * So the user's own statement can run, through every hook and event trigger.
 *
 * Only this index's own cache entry is changed, which an error destroys.  Should
 * the server ever not use it, the index is simply built.
 */
void
index_leave_unbuilt(Relation index)
{
	static IndexAmRoutine routines;

	real_routines = index->rd_indam;
	routines = *real_routines;
	routines.ambuild = build_nothing;
	index->rd_indam = &routines;
}

static double
scan_nothing(Relation table, Relation index, IndexInfo *info, bool allow_sync,
			 bool any_visible, bool progress, BlockNumber start,
			 BlockNumber count, IndexBuildCallback callback, void *state,
			 TableScanDesc scan)
{
	return 0;
}

/* Give an index the pages that it would have if its table were empty. */
static void
build_empty(Relation table, Relation index)
{
	const TableAmRoutine *real = table->rd_tableam;
	TableAmRoutine routines = *real;
	IndexInfo *info = BuildIndexInfo(index);

	routines.index_build_range_scan = scan_nothing;
	table->rd_tableam = &routines;
	PG_TRY();
	{
		(void) index->rd_indam->ambuild(table, index, info);
	}
	PG_FINALLY();
	{
		table->rd_tableam = real;
	}
	PG_END_TRY();
}

/*
 * Make an index with no entries, as the table's owner and unseen by event
 * triggers.  It takes ShareLock, so no writer can miss it.  If it is to be ready
 * at once, it gets the rows that are written from now on.
 */
Oid
index_create_unbuilt(Oid relid, const char *definition, const char *name,
					 Oid tablespace, bool ready)
{
	Identity before = become_owner(relid);
	Relation table = table_open(relid, ShareLock);
	List *parsed;
	IndexStmt *statement;
	Relation index;
	Oid id;

	use_plain_settings();
	parsed = pg_parse_query(definition);
	statement = list_length(parsed) == 1
					? (IndexStmt *) linitial_node(RawStmt, parsed)->stmt
					: NULL;
	if (statement == NULL || !IsA(statement, IndexStmt) ||
		statement->concurrent || statement->if_not_exists)
		ereport(ERROR, errcode(ERRCODE_INVALID_OBJECT_DEFINITION),
				errmsg("the job's definition is not that of a plain index"));
	statement->idxname = pstrdup(name);
	statement->relation->inh = false;
	statement->tableSpace =
		OidIsValid(tablespace) ? get_tablespace_name(tablespace) : NULL;

	statement = transformIndexStmt(relid, statement, definition);
	id = define_unbuilt_index(relid, statement).objectId;
	CommandCounterIncrement();

	index = index_open(id, NoLock);
	if (index->rd_rel->relkind == RELKIND_INDEX)
	{
		IndexInfo *info = BuildIndexInfo(index);

		index_leave_unbuilt(index);
		fill_index(table, index, info, false);
		if (ready)
		{
			build_empty(table, index);
			index_set_state(id, INDEX_READY);
		}
	}
	index_close(index, NoLock);
	table_close(table, NoLock);
	end_as_owner(before);
	return id;
}

static void
set_tree(Oid index, int column, Datum tree)
{
	Relation pg_index = table_open(IndexRelationId, RowExclusiveLock);
	bool isnull = false;

	update_row(IndexRelationId,
			   heap_modify_tuple_by_cols(index_row(index),
										 RelationGetDescr(pg_index), 1, &column,
										 &tree, &isnull),
			   IndexGetRelation(index, false));
	table_close(pg_index, RowExclusiveLock);
}

static void
copy_tree(Oid to, Oid from, AttrNumber column)
{
	bool isnull;
	Datum tree = SysCacheGetAttr(INDEXRELID, index_row(from), column, &isnull);

	if (!isnull)
		set_tree(to, column, tree);
}

/* CREATE INDEX would insist that it is immutable.  No query may use this index. */
void
index_set_predicate(Oid index, Node *predicate)
{
	recordDependencyOnSingleRelExpr(&(ObjectAddress){RelationRelationId, index},
									predicate, IndexGetRelation(index, false),
									DEPENDENCY_NORMAL, DEPENDENCY_AUTO, false);
	set_tree(index, Anum_pg_index_indpred,
			 CStringGetTextDatum(nodeToString(predicate)));
}

/*
 * VACUUM says that a table has no index if none is ready.  Its writers would then
 * make HOT updates of the columns that are being indexed.
 */
void
index_announce(Oid table)
{
	HeapTuple row = SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(table));

	if (!HeapTupleIsValid(row) || ((Form_pg_class) GETSTRUCT(row))->relhasindex)
		return;
	((Form_pg_class) GETSTRUCT(row))->relhasindex = true;
	update_row(RelationRelationId, row, table);
}

/* Free its space, unless it is ready.  Writers that saw it ready must be gone. */
void
index_empty(Oid index)
{
	Relation relation = index_open(index, RowExclusiveLock);

	if (relation->rd_rel->relkind == RELKIND_INDEX &&
		!relation->rd_index->indisready)
		RelationTruncate(relation, 0);
	index_close(relation, NoLock);
}

/* For pg_stat_progress_create_index. */
static void
report_start(Oid table, Oid index)
{
	pgstat_progress_start_command(PROGRESS_COMMAND_CREATE_INDEX, table);
	pgstat_progress_update_param(
		PROGRESS_CREATEIDX_COMMAND,
		PROGRESS_CREATEIDX_COMMAND_CREATE_CONCURRENTLY);
	pgstat_progress_update_param(PROGRESS_CREATEIDX_INDEX_OID, index);
}

/* This scans with the transaction's snapshot, so it needs READ COMMITTED. */
void
index_fill(Oid id)
{
	Oid relid = IndexGetRelation(id, false);
	Identity before = become_owner(relid);
	Relation table = table_open(relid, ShareUpdateExclusiveLock);
	Relation index = index_open(id, RowExclusiveLock);
	IndexInfo *info = BuildIndexInfo(index);

	Assert(!IsolationUsesXactSnapshot() && table->rd_rel->relhasindex);
	report_start(relid, id);
	index_empty(id);
	info->ii_Concurrent = true;
	fill_index(table, index, info, true);
	pgstat_progress_end_command();

	index_close(index, NoLock);
	table_close(table, NoLock);
	end_as_owner(before);
}

/* Add the rows that it lacks.  Returns the limit for outwait_snapshots. */
TransactionId
index_catch_up(Oid index)
{
	Oid table = IndexGetRelation(index, false);
	TransactionId limit;

	report_start(table, index);
	PushActiveSnapshot(GetLatestSnapshot());
	validate_index(table, index, GetActiveSnapshot());
	limit = GetActiveSnapshot()->xmin;
	PopActiveSnapshot();
	pgstat_progress_end_command();
	return limit;
}

static VirtualTransactionId *
older_snapshots(TransactionId limit, int *count)
{
	return GetCurrentVirtualXIDs(limit, true, false,
								 PROC_IS_AUTOVACUUM | PROC_IN_VACUUM |
									 PROC_IN_SAFE_IC,
								 count);
}

/* Wait for the snapshots that others have now, if their xmin is not above that. */
bool
outwait_snapshots(TransactionId limit, Duration patience)
{
	Instant deadline = deadline_after(patience);
	int left;
	VirtualTransactionId *old = older_snapshots(limit, &left);

	while (left > 0 && time_until(deadline) > 0)
	{
		int count;
		VirtualTransactionId *now;
		int kept = 0;

		proc_sleep(2 * MSEC);
		now = older_snapshots(limit, &count);
		for (int i = 0; i < left; i++)
		{
			for (int j = 0; j < count; j++)
			{
				if (VirtualTransactionIdEquals(old[i], now[j]))
					old[kept++] = now[j];
			}
		}
		left = kept;
		pfree(now);
	}
	return left == 0;
}

/*
 * Make a partitioned index valid if every partition has a valid part of it, and
 * likewise those below it.  The server does that only when a part is attached.
 */
void
index_validate_parents(Oid index)
{
	Oid table = IndexGetRelation(index, false);
	int missing = 0;
	ListCell *cell;

	if (get_rel_relkind(index) != RELKIND_PARTITIONED_INDEX ||
		get_index_isvalid(index))
		return;

	LockRelationOid(table, ShareUpdateExclusiveLock);
	foreach(cell, find_inheritance_children(table, NoLock))
		missing += get_rel_relkind(lfirst_oid(cell)) != RELKIND_FOREIGN_TABLE;
	foreach(cell, find_inheritance_children(index, NoLock))
	{
		index_validate_parents(lfirst_oid(cell));
		missing -= get_index_isvalid(lfirst_oid(cell));
	}
	if (missing == 0)
		index_set_state(index, INDEX_VALID);
}

/* Drop an index that nobody else can have open, without locking them out. */
void
index_remove(Oid id)
{
	Relation index = index_open(id, AccessExclusiveLock);

	TransferPredicateLocksToHeapRelation(index);
	index_close(index, NoLock);
	performDeletion(&(ObjectAddress){RelationRelationId, id}, DROP_RESTRICT,
					PERFORM_DELETION_CONCURRENT_LOCK |
						PERFORM_DELETION_INTERNAL);
	CommandCounterIncrement();
}

/*
 * Put a built index in the place of one that this transaction has just made, as
 * REINDEX CONCURRENTLY does: with its name, its constraint and its parent.  It
 * also gets that one's expressions, which must differ only in form.
 */
void
index_substitute(Oid built, Oid unbuilt, IndexState state)
{
	LockRelationOid(IndexGetRelation(built, false), ShareUpdateExclusiveLock);
	index_concurrently_swap(built, unbuilt, psprintf("dbcoord_%u", unbuilt));
	CommandCounterIncrement();
	copy_tree(built, unbuilt, Anum_pg_index_indexprs);
	copy_tree(built, unbuilt, Anum_pg_index_indpred);
	index_set_state(built, state);
	index_remove(unbuilt);

	/* With thousands of partitions, these would fill the lock table. */
	relation_weaken_lock(unbuilt, AccessExclusiveLock, NoLock);
	relation_weaken_lock(unbuilt, ShareUpdateExclusiveLock, NoLock);
}
