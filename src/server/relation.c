/*
 * relation.c
 *	  Users' relations: their names, owners and sizes, and our locks on them.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/relation.h"
#include "access/transam.h"
#include "catalog/namespace.h"
#include "catalog/pg_inherits.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "server/before.h"
#include "server/lockmgr.h"
#include "server/relation.h"

/* Takes no lock, and leaves any complaint about the name to the statement. */
Oid
relation_find(const RangeVar *name)
{
	if (name->schemaname == NULL)
		return RelnameGetRelid(name->relname);
	return get_relname_relid(name->relname,
							 LookupNamespaceNoError(name->schemaname));
}

/* Can other connections be using it?  This takes no lock. */
bool
relation_is_old(Oid relid)
{
	const FormData_pg_class *before = relation_before(relid);

	return before != NULL && before->relpersistence != RELPERSISTENCE_TEMP;
}

/*
 * A table or an index, and then all its partitions or children.  No lock is taken,
 * and find_all_inheritors would fail on one that has just been dropped.
 */
List *
relation_family(Oid relid)
{
	List *family = OidIsValid(relid) ? list_make1_oid(relid) : NIL;

	for (int i = 0; i < list_length(family); i++)
	{
		FormData_pg_class parent = relation_form(list_nth_oid(family, i));
		List *children;

		if (!parent.relhassubclass)
			continue;
		children = find_inheritance_children(parent.oid, NoLock);
		if (parent.relkind == RELKIND_RELATION ||
			parent.relkind == RELKIND_FOREIGN_TABLE)
			family = list_concat_unique_oid(family, children);
		else /* a partition has only one parent */
			family = list_concat(family, children);
	}
	return family;
}

/* As SQL writes it. */
char *
relation_qualified_name(Oid relid)
{
	return quote_qualified_identifier(
		get_namespace_name(get_rel_namespace(relid)), get_rel_name(relid));
}

/* With its TOAST table, in kB.  This one does lock, for a moment. */
int64
relation_size(Oid relid)
{
	Relation table = try_relation_open(relid, AccessShareLock);
	int64 size = 0;

	if (table == NULL)
		return 0;
	if (RELKIND_HAS_STORAGE(table->rd_rel->relkind))
		size = (int64) RelationGetNumberOfBlocks(table) * (BLCKSZ / 1024);
	if (OidIsValid(table->rd_rel->reltoastrelid))
		size += relation_size(table->rd_rel->reltoastrelid);
	relation_close(table, AccessShareLock);
	return size;
}

/* A copy of its row of pg_class, which is zeroed if there is none. */
FormData_pg_class
relation_form(Oid relid)
{
	HeapTuple row = SearchSysCache1(RELOID, ObjectIdGetDatum(relid));
	FormData_pg_class form = {0};

	if (HeapTupleIsValid(row))
	{
		memcpy(&form, GETSTRUCT(row), CLASS_TUPLE_SIZE);
		ReleaseSysCache(row);
	}
	return form;
}

/* Is this backend using it now? */
bool
relation_is_open(Oid relid)
{
	Relation relation =
		relation_locks(relid) != 0 ? RelationIdGetRelation(relid) : NULL;
	bool open = relation != NULL && relation->rd_refcnt > 1;

	if (relation != NULL)
		RelationClose(relation);
	return open;
}

/* The modes in which this backend has it locked. */
LOCKMASK
relation_locks(Oid relid)
{
	LOCKTAG tag;

	SET_LOCKTAG_RELATION(tag, MyDatabaseId, relid);
	return lockmgr_held_modes(&tag);
}

/*
 * Exchange all that the current subtransaction holds of one mode for a weaker
 * mode.  The caller must know that it needs no more than that.
 */
void
relation_weaken_lock(Oid relid, LOCKMODE mode, LOCKMODE weaker)
{
	LockRef lock = {.mode = mode};
	int64 count = 0;

	SET_LOCKTAG_RELATION(lock.tag, MyDatabaseId, relid);
	if (!lock_held_by_me(&lock.tag, mode))
		return;
	if (weaker != NoLock)
		LockRelationOid(relid, weaker);

	/* Taking it once more is the way to its entry. */
	(void) lockmgr_try(&lock);
	for (int i = 0; i < lock.local->numLockOwners; i++)
	{
		if (lock.local->lockOwners[i].owner == CurrentResourceOwner)
			count = lock.local->lockOwners[i].nLocks;
	}
	while (count-- > 0)
		LockRelease(&lock.tag, mode, false);
}

/* The users' older relations that this backend has locked in any of these modes. */
List *
relations_locked(LOCKMASK modes)
{
	List *relations = NIL;
	ListCell *cell;

	foreach(cell, lockmgr_my_locks())
	{
		const HeldLock *lock = lfirst(cell);

		if (lock->tag.locktag_type == LOCKTAG_RELATION &&
			(lock->modes & modes) != 0 &&
			lock->tag.locktag_field2 >= FirstNormalObjectId &&
			relation_is_old(lock->tag.locktag_field2))
			relations = lappend_oid(relations, lock->tag.locktag_field2);
	}
	return relations;
}

/*
 * Act as the server does for a table's maintenance: as its owner, in a restricted
 * operation.  So nobody lends rights to the owner's functions.  An abort undoes
 * this too.
 */
Identity
become_owner(Oid relid)
{
	FormData_pg_class table = relation_form(relid);
	Identity before;

	if (!OidIsValid(table.relowner) ||
		table.relpersistence == RELPERSISTENCE_TEMP)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_TABLE),
				errmsg("table with OID %u does not exist", relid));

	/* Forced row security would hide rows from the check of a foreign key. */
	GetUserIdAndSecContext(&before.user, &before.security_context);
	SetUserIdAndSecContext(table.relowner, before.security_context |
											   SECURITY_RESTRICTED_OPERATION |
											   SECURITY_NOFORCE_RLS);
	before.settings_level = NewGUCNestLevel();
	return before;
}

void
end_as_owner(Identity before)
{
	AtEOXact_GUC(false, before.settings_level);
	SetUserIdAndSecContext(before.user, before.security_context);
}
