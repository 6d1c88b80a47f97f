/*
 * catalog.c
 *	  Finding, reading and writing the extension's own tables.
 *
 * They are used as the server uses its catalogs: by index scans and plain
 * tuple operations, with no SQL.  So search_path plays no part, and callers
 * check privileges themselves.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/relscan.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "catalog/indexing.h"
#include "catalog/pg_am.h"
#include "nodes/execnodes.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "server/catalog.h"

/* Our tables are in the schema of the function being called. */
Oid
catalog_schema(FunctionCallInfo fcinfo)
{
	return get_func_namespace(fcinfo->flinfo->fn_oid);
}

static void
report_missing(const char *name)
{
	ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
			errmsg("relation \"%s\" of extension dbcoord does not exist",
				   name));
}

Oid
catalog_lookup(Oid schema, const char *name)
{
	Oid relid = get_relname_relid(name, schema);

	if (!OidIsValid(relid))
		report_missing(name);
	return relid;
}

static bool
has_shape(Relation table, const TableShape *shape)
{
	TupleDesc desc = RelationGetDescr(table);

	if (table->rd_rel->relkind != RELKIND_RELATION ||
		table->rd_rel->relam != HEAP_TABLE_AM_OID ||
		desc->natts < shape->ncolumns)
		return false;
	for (int i = 0; i < shape->ncolumns; i++)
	{
		if (TupleDescAttr(desc, i)->atttypid != shape->types[i])
			return false;
	}
	return true;
}

/* A table that someone has altered must give an error, not a crash. */
Relation
catalog_open(Oid relid, LOCKMODE mode, const TableShape *shape)
{
	Relation table = try_table_open(relid, mode);

	if (table == NULL) /* dropped while we waited for the lock */
		report_missing(shape->name);
	if (!has_shape(table, shape))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg(
				"table \"%s\" does not have the columns that dbcoord created",
				shape->name));
	return table;
}

/* The catalog routines fill only what a catalog can have. */
static void
check_writable(Relation table, int ncolumns, CatalogIndexState indexes)
{
	bool plain = RelationGetNumberOfAttributes(table) == ncolumns;

	for (int i = 0; i < indexes->ri_NumIndices; i++)
	{
		const IndexInfo *info = indexes->ri_IndexRelationInfo[i];

		plain &= info->ii_Expressions == NIL && info->ii_Predicate == NIL &&
				 info->ii_ExclusionOps == NULL;
	}
	if (!plain)
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg(
				"table \"%s\" has an added column or an index that dbcoord cannot maintain",
				RelationGetRelationName(table)));
}

/* Insert a row without nulls, or replace one that the caller has locked. */
void
catalog_store(Relation table, const TableShape *shape, ItemPointer replaced,
			  Datum *values)
{
	CatalogIndexState indexes = CatalogOpenIndexes(table);
	HeapTuple tuple;

	check_writable(table, shape->ncolumns, indexes);
	tuple = heap_form_tuple(RelationGetDescr(table), values,
							palloc0(shape->ncolumns * sizeof(bool)));
	if (replaced != NULL)
		CatalogTupleUpdateWithInfo(table, replaced, tuple, indexes);
	else
		CatalogTupleInsertWithInfo(table, tuple, indexes);
	CatalogCloseIndexes(indexes);
	CommandCounterIncrement();
}

/*
 * The table's index of that name, or InvalidOid.  An index is no member of the
 * extension, so the schema's owner can drop it and use the name for another.
 */
static Oid
find_index(Relation table, const char *name)
{
	Oid index = get_relname_relid(name, RelationGetNamespace(table));

	if (OidIsValid(index) &&
		IndexGetRelation(index, true) == RelationGetRelid(table) &&
		get_index_isvalid(index))
		return index;
	return InvalidOid;
}

/*
 * Begin a scan by the named index or, with NULL or if that index is gone, of
 * the whole table.
 *
 * The scan returns every version that is not dead, and latest_next picks those
 * that a new snapshot sees.  Scanning with that snapshot itself would take
 * predicate locks, and fail serializable transactions over rows that they
 * never asked to read.
 */
void
latest_begin(LatestScan *scan, Relation table, const char *index, int nkeys,
			 ScanKey keys)
{
	Oid indexid = index != NULL ? find_index(table, index) : InvalidOid;

	memset(scan, 0, sizeof(LatestScan));
	scan->table = table;
	scan->latest = RegisterSnapshot(GetLatestSnapshot());
	InitNonVacuumableSnapshot(scan->any_version, GlobalVisTestFor(table));
	scan->scan = systable_beginscan(table, indexid, OidIsValid(indexid),
									&scan->any_version, nkeys, keys);
}

HeapTuple
latest_next(LatestScan *scan)
{
	HeapTuple tuple;

	while ((tuple = systable_getnext(scan->scan)) != NULL &&
		   !latest_visible_to(scan, scan->latest))
		scan->passed++;
	return tuple;
}

/* Does a snapshot see the row that latest_next has just returned? */
bool
latest_visible_to(LatestScan *scan, Snapshot snapshot)
{
	return table_tuple_satisfies_snapshot(scan->table, scan->scan->slot,
										  snapshot);
}

/* In place of latest_next: another's open transaction that has added a row. */
TransactionId
latest_find_inserter(LatestScan *scan)
{
	SnapshotData dirty;

	InitDirtySnapshot(dirty);
	while (systable_getnext(scan->scan) != NULL)
	{
		if (latest_visible_to(scan, &dirty) && TransactionIdIsValid(dirty.xmin))
			return dirty.xmin;
	}
	return InvalidTransactionId;
}

void
latest_end(LatestScan *scan)
{
	systable_endscan(scan->scan);
	UnregisterSnapshot(scan->latest);
}

/*
 * Would a new scan still return this version of a row?  The caller's snapshot
 * must keep it from being pruned.  SnapshotAny takes no predicate lock.
 */
bool
latest_has_version(Relation table, ItemPointer tid)
{
	Snapshot latest = RegisterSnapshot(GetLatestSnapshot());
	TupleTableSlot *slot = table_slot_create(table, NULL);
	bool visible =
		table_tuple_fetch_row_version(table, tid, SnapshotAny, slot) &&
		table_tuple_satisfies_snapshot(table, slot, latest);

	ExecDropSingleTupleTableSlot(slot);
	UnregisterSnapshot(latest);
	return visible;
}
