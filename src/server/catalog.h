/*
 * catalog.h
 *	  Finding, reading and writing the extension's own tables.
 */
#ifndef DBCOORD_CATALOG_H
#define DBCOORD_CATALOG_H

#include "access/genam.h"
#include "fmgr.h"
#include "utils/rel.h"

/* The columns that the library expects a table to begin with. */
typedef struct TableShape
{
	const char *name;
	int ncolumns;
	const Oid *types;
} TableShape;

/* A scan of the rows as they are now, whatever the isolation level. */
typedef struct LatestScan
{
	Relation table;
	SysScanDesc scan;
	SnapshotData any_version;
	Snapshot latest;
	int64 passed; /* versions that it did not see */
} LatestScan;

extern Oid catalog_schema(FunctionCallInfo fcinfo);
extern Oid catalog_lookup(Oid schema, const char *name);
extern Relation catalog_open(Oid relid, LOCKMODE mode, const TableShape *shape);
extern void catalog_store(Relation table, const TableShape *shape,
						  ItemPointer replaced, Datum *values);

extern void latest_begin(LatestScan *scan, Relation table, const char *index,
						 int nkeys, ScanKey keys);
extern HeapTuple latest_next(LatestScan *scan);
extern bool latest_visible_to(LatestScan *scan, Snapshot snapshot);
extern TransactionId latest_find_inserter(LatestScan *scan);
extern void latest_end(LatestScan *scan);
extern bool latest_has_version(Relation table, ItemPointer tid);

#endif /* DBCOORD_CATALOG_H */
