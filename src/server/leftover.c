/*
 * leftover.c
 *	  Finding and dropping the invalid indexes that failed builds leave.
 *
 * An index is also invalid while it is being built.  Its builder holds
 * ShareUpdateExclusiveLock on the table, so whoever has that lock can tell.
 *
 * Some of these functions commit, as concurrent statements do, so they are only
 * for the start of one.  They leave an active snapshot for it, as the portal did.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/dependency.h"
#include "catalog/pg_index.h"
#include "storage/lmgr.h"
#include "tcop/pquery.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "server/latest.h"
#include "server/leftover.h"

/* The OIDs of the database's invalid indexes. */
List *
invalid_indexes(void)
{
	Relation pg_index = table_open(IndexRelationId, AccessShareLock);
	List *indexes = NIL;
	ScanKeyData key;
	LatestScan scan;
	HeapTuple row;

	ScanKeyInit(&key, Anum_pg_index_indisvalid, BTEqualStrategyNumber, F_BOOLEQ,
				BoolGetDatum(false));
	latest_begin(&scan, pg_index, NULL, 1, &key);
	while ((row = latest_next(&scan)) != NULL)
		indexes =
			lappend_oid(indexes, ((Form_pg_index) GETSTRUCT(row))->indexrelid);
	latest_end(&scan);
	table_close(pg_index, AccessShareLock);
	return indexes;
}

/* In whichever schema it is.  InvalidOid if the table has none. */
Oid
dead_index_named(Oid table, const char *name)
{
	Relation pg_index = table_open(IndexRelationId, AccessShareLock);
	Oid found = InvalidOid;
	ScanKeyData key;
	LatestScan scan;
	HeapTuple row;

	ScanKeyInit(&key, Anum_pg_index_indrelid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(table));
	latest_begin(&scan, pg_index, "pg_index_indrelid_index", 1, &key);
	while ((row = latest_next(&scan)) != NULL)
	{
		Form_pg_index index = (Form_pg_index) GETSTRUCT(row);
		const char *its =
			index->indislive ? NULL : get_rel_name(index->indexrelid);

		if (its != NULL && strcmp(its, name) == 0)
			found = index->indexrelid;
	}
	latest_end(&scan);
	table_close(pg_index, AccessShareLock);
	return found;
}

/* A copy of an index's row, or NULL.  The caches may not have heard of it. */
static HeapTuple
latest_index_row(Oid index)
{
	Relation pg_index = table_open(IndexRelationId, AccessShareLock);
	ScanKeyData key;
	LatestScan scan;
	HeapTuple row;

	ScanKeyInit(&key, Anum_pg_index_indexrelid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(index));
	latest_begin(&scan, pg_index, "pg_index_indexrelid_index", 1, &key);
	row = heap_copytuple(latest_next(&scan));
	latest_end(&scan);
	table_close(pg_index, AccessShareLock);
	return row;
}

/* Is an index invalid for good?  The caller has done outwait_builders. */
bool
index_is_abandoned(Oid index)
{
	HeapTuple row = latest_index_row(index);

	/* A build unlocks the table before it commits its index as valid. */
	if (row != NULL && !(row->t_data->t_infomask & HEAP_XMAX_INVALID) &&
		!HEAP_XMAX_IS_LOCKED_ONLY(row->t_data->t_infomask))
	{
		XactLockTableWait(HeapTupleHeaderGetUpdateXid(row->t_data), NULL, NULL,
						  XLTW_None);
		row = latest_index_row(index);
	}
	return row != NULL && !((Form_pg_index) GETSTRUCT(row))->indisvalid;
}

/* The table that a TOAST table serves; any other is its own. */
Oid
table_for_toast(Oid relid)
{
	Oid table;
	int32 column;

	/* Despite its name, this follows any relation's dependency on another. */
	if (get_rel_relkind(relid) == RELKIND_TOASTVALUE &&
		sequenceIsOwned(relid, DEPENDENCY_INTERNAL, &table, &column))
		return table;
	return relid;
}

/* Commit, and if there is a table, lock it before we have a snapshot again. */
static void
restart(Oid table)
{
	MemoryContext context = CurrentMemoryContext;

	if (ActiveSnapshotSet())
		PopActiveSnapshot();
	CommitTransactionCommand();
	StartTransactionCommand();
	MemoryContextSwitchTo(context);
	if (OidIsValid(table))
		LockRelationOid(table, ShareUpdateExclusiveLock);
	PushActiveSnapshot(GetTransactionSnapshot());
}

/* Get the lock of a table's builders, who would wait for our snapshot. */
void
outwait_builders(Oid table)
{
	if (!ConditionalLockRelationOid(table, ShareUpdateExclusiveLock))
		restart(table);
}

/* As DROP INDEX CONCURRENTLY, with no event triggers.  It unlocks the table. */
void
drop_abandoned_index(Oid index)
{
	MemoryContext context = CurrentMemoryContext;
	ObjectAddresses *objects = new_object_addresses();
	ObjectAddress object;

	ObjectAddressSet(object, RelationRelationId, index);

	/* performDeletion would lock the index against all traffic. */
	add_exact_object_address(&object, objects);
	performMultipleDeletions(objects, DROP_RESTRICT,
							 PERFORM_DELETION_CONCURRENTLY |
								 PERFORM_DELETION_INTERNAL);
	MemoryContextSwitchTo(context);
	restart(InvalidOid);
}

/*
 * Call after the statement.  A build has popped our snapshot, but a statement
 * that skipped has not, and after a commit the portal no longer will.
 */
void
forget_own_snapshot(void)
{
	if (ActivePortal != NULL && ActivePortal->portalSnapshot == NULL &&
		ActiveSnapshotSet())
		PopActiveSnapshot();
}
