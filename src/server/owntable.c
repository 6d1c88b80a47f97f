/*
 * owntable.c
 *	  Finding and opening the extension's own tables.
 */
#include "postgres.h"

#include <sys/stat.h>

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/dependency.h"
#include "catalog/pg_am.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_subscription.h"
#include "catalog/pg_subscription_rel.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/catcache.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "server/owntable.h"

/* Our tables are in the schema of the function being called. */
Oid
own_schema(FunctionCallInfo fcinfo)
{
	return get_func_namespace(fcinfo->flinfo->fn_oid);
}

/*
 * One of our tables, for code that no function of ours has called.  InvalidOid if
 * the extension, or its installed version, has none.  Anyone could have made
 * another table of that name.
 */
Oid
own_relation_if_installed(const char *name)
{
	Relation pg_extension = table_open(ExtensionRelationId, AccessShareLock);
	Oid relid = InvalidOid;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple row;

	ScanKeyInit(&key, Anum_pg_extension_extname, BTEqualStrategyNumber,
				F_NAMEEQ, CStringGetDatum("dbcoord"));
	scan = systable_beginscan(pg_extension, ExtensionNameIndexId, true, NULL, 1,
							  &key);
	if ((row = systable_getnext(scan)) != NULL)
	{
		const FormData_pg_extension *extension =
			(Form_pg_extension) GETSTRUCT(row);

		relid = get_relname_relid(name, extension->extnamespace);
		if (OidIsValid(relid) &&
			getExtensionOfObject(RelationRelationId, relid) != extension->oid)
			relid = InvalidOid;
	}
	systable_endscan(scan);
	table_close(pg_extension, AccessShareLock);
	return relid;
}

/* InvalidOid if there is no such relation. */
Oid
relation_owner(Oid relid)
{
	HeapTuple row = SearchSysCache1(RELOID, ObjectIdGetDatum(relid));
	Oid owner;

	if (!HeapTupleIsValid(row))
		return InvalidOid;
	owner = ((Form_pg_class) GETSTRUCT(row))->relowner;
	ReleaseSysCache(row);
	return owner;
}

static void
report_missing(const char *name)
{
	ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
			errmsg("relation \"%s\" of extension dbcoord does not exist",
				   name));
}

Oid
own_relation(Oid schema, const char *name)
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
own_table_open(Oid relid, LOCKMODE mode, const TableShape *shape)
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

/* Lock without waiting, or else set *obstacle, which may be NULL. */
bool
own_relation_try_lock(Oid relid, LOCKMODE mode, LockRef *obstacle)
{
	if (ConditionalLockRelationOid(relid, mode))
		return true;
	if (obstacle != NULL)
	{
		*obstacle = (LockRef){.mode = mode};
		SET_LOCKTAG_RELATION(obstacle->tag, MyDatabaseId, relid);
	}
	return false;
}

/* The same, and open it.  Close it with that mode: a write keeps its own lock. */
Relation
own_table_try_open(Oid relid, LOCKMODE mode, const TableShape *shape,
				   LockRef *obstacle)
{
	if (!own_relation_try_lock(relid, mode, obstacle))
		return NULL;
	return own_table_open(relid, NoLock, shape);
}

/* No lock is taken, so a rewrite may just have replaced the file that we see. */
bool
own_table_has_no_pages(Oid relid)
{
	Datum path =
		DirectFunctionCall1(pg_relation_filepath, ObjectIdGetDatum(relid));
	struct stat file;

	return stat(TextDatumGetCString(path), &file) == 0 && file.st_size == 0;
}

/* The name of an enabled subscription that writes to the table, or NULL. */
char *
own_table_subscription(Relation table)
{
	CatCList *feeds =
		SearchSysCacheList1(SUBSCRIPTIONRELMAP,
							ObjectIdGetDatum(RelationGetRelid(table)));
	char *name = NULL;

	for (int i = 0; name == NULL && i < feeds->n_members; i++)
	{
		Oid id =
			((Form_pg_subscription_rel) GETSTRUCT(&feeds->members[i]->tuple))
				->srsubid;
		HeapTuple row = SearchSysCache1(SUBSCRIPTIONOID, ObjectIdGetDatum(id));

		if (!HeapTupleIsValid(row))
			continue;
		if (((Form_pg_subscription) GETSTRUCT(row))->subenabled)
			name = pstrdup(
				NameStr(((Form_pg_subscription) GETSTRUCT(row))->subname));
		ReleaseSysCache(row);
	}
	ReleaseSysCacheList(feeds);
	return name;
}
