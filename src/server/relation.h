/*
 * relation.h
 *	  Users' relations: their names, owners and sizes, and our locks on them.
 */
#ifndef DBCOORD_RELATION_H
#define DBCOORD_RELATION_H

#include "catalog/pg_class.h"
#include "nodes/primnodes.h"
#include "storage/lock.h"

/* The lock modes that keep writers out of a table. */
#define WRITE_BLOCKING_MODES (~(LOCKBIT_ON(ShareLock) - 1))

/* Who we were, before we became a table's owner. */
typedef struct Identity
{
	Oid user;
	int security_context;
	int settings_level;
} Identity;

extern Oid relation_find(const RangeVar *name);
extern bool relation_is_old(Oid relid);
extern List *relation_family(Oid relid);
extern char *relation_qualified_name(Oid relid);
extern int64 relation_size(Oid relid);
extern FormData_pg_class relation_form(Oid relid);

extern bool relation_is_open(Oid relid);
extern LOCKMASK relation_locks(Oid relid);
extern void relation_weaken_lock(Oid relid, LOCKMODE mode, LOCKMODE weaker);
extern List *relations_locked(LOCKMASK modes);

extern Identity become_owner(Oid relid);
extern void end_as_owner(Identity before);

#endif /* DBCOORD_RELATION_H */
