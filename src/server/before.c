/*
 * before.c
 *	  The catalogs without the changes of this transaction.
 *
 * That is how every other connection sees them.  Comparing the two views tells
 * what the transaction has done, with no record of our own to keep in step with
 * savepoints, and even if it did so before the library was loaded.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/indexing.h"
#include "utils/fmgroids.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "server/before.h"

/* Registering makes a copy, and no command of ours is before the first. */
static Snapshot
snapshot_before(Oid catalog)
{
	Snapshot snapshot = RegisterSnapshot(GetCatalogSnapshot(catalog));

	Assert(snapshot->regd_count == 1);
	snapshot->curcid = FirstCommandId;
	return snapshot;
}

/* Copies of the rows that had this OID in the index's first column. */
List *
rows_before(Oid catalog, Oid index, AttrNumber column, Oid value)
{
	Relation table = table_open(catalog, AccessShareLock);
	Snapshot snapshot = snapshot_before(catalog);
	List *rows = NIL;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple row;

	ScanKeyInit(&key, column, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(value));
	scan = systable_beginscan(table, index, true, snapshot, 1, &key);
	while ((row = systable_getnext(scan)) != NULL)
		rows = lappend(rows, heap_copytuple(row));
	systable_endscan(scan);
	UnregisterSnapshot(snapshot);
	table_close(table, AccessShareLock);
	return rows;
}

/* NULL if there was no such relation. */
const FormData_pg_class *
relation_before(Oid relid)
{
	List *rows = rows_before(RelationRelationId, ClassOidIndexId,
							 Anum_pg_class_oid, relid);

	return rows != NIL ? (Form_pg_class) GETSTRUCT((HeapTuple) linitial(rows))
					   : NULL;
}

static bool
is_written_by_us(HeapTuple row)
{
	return TransactionIdIsCurrentTransactionId(
		HeapTupleHeaderGetXmin(row->t_data));
}

/* If so, whoever updates the row in place waits for this transaction to end. */
bool
relation_row_is_changed(Oid relid)
{
	HeapTuple row = SearchSysCache1(RELOID, ObjectIdGetDatum(relid));
	bool changed = HeapTupleIsValid(row) && is_written_by_us(row);

	if (HeapTupleIsValid(row))
		ReleaseSysCache(row);
	return changed;
}

/* Has this transaction inserted, updated or deleted any of its rows? */
bool
catalog_is_changed(Oid catalog)
{
	Relation table = table_open(catalog, AccessShareLock);
	SysScanDesc scan =
		systable_beginscan(table, InvalidOid, false, SnapshotAny, 0, NULL);
	bool changed = false;
	HeapTuple row;

	while (!changed && (row = systable_getnext(scan)) != NULL)
		changed = is_written_by_us(row) ||
				  (!(row->t_data->t_infomask & HEAP_XMAX_INVALID) &&
				   !HEAP_XMAX_IS_LOCKED_ONLY(row->t_data->t_infomask) &&
				   TransactionIdIsCurrentTransactionId(
					   HeapTupleHeaderGetUpdateXid(row->t_data)));
	systable_endscan(scan);
	table_close(table, AccessShareLock);
	return changed;
}
