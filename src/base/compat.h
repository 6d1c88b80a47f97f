/*
 * compat.h
 *	  Every difference between PostgreSQL 14 and 18 that dbcoord meets.
 */
#ifndef DBCOORD_COMPAT_H
#define DBCOORD_COMPAT_H

#include "catalog/pg_database.h"
#include "executor/executor.h"
#include "lib/ilist.h"
#include "storage/proc.h"
#include "utils/acl.h"
#include "utils/backend_status.h"
#include "utils/guc_tables.h"
#include "utils/timeout.h"
#if PG_VERSION_NUM >= 160000
#include "varatt.h"
#endif

#if PG_VERSION_NUM < 140000 || PG_VERSION_NUM >= 190000
#error "dbcoord supports PostgreSQL 14 to 18"
#endif

/*
 * The lock manager's lists are SHM_QUEUEs before 16 and dlists from then on.
 * Both are rings that begin with the same two pointers.  A zeroed head, which
 * may be changing under us, is read once and taken for an empty list.
 */
#define shared_list_foreach(iter, list)                                        \
	for ((iter).end = (dlist_node *) &(list),                                  \
		(iter).cur = ((volatile dlist_node *) (iter).end)->next;               \
		 (iter).cur != NULL && (iter).cur != (iter).end;                       \
		 (iter).cur = (iter).cur->next)
#define shared_list_item(type, member, iter)                                   \
	((type *) ((char *) (iter).cur - offsetof(type, member)))

#if PG_VERSION_NUM < 150000
#define MarkGUCPrefixReserved(prefix) EmitWarningsOnPlaceholders(prefix)
#endif

#if PG_VERSION_NUM >= 160000
#define local_beentry(index) pgstat_get_local_beentry_by_index(index)
#define owns_database(db, role) object_ownercheck(DatabaseRelationId, db, role)
#define guc_extra_alloc(size) guc_malloc(LOG, size)
#define guc_extra_free(extra) guc_free(extra)
#define find_setting(name) find_option(name, false, false, ERROR)
#else
#define local_beentry(index) pgstat_fetch_stat_local_beentry(index)
#define owns_database(db, role) pg_database_ownercheck(db, role)
#define guc_extra_alloc(size) malloc(size)
#define guc_extra_free(extra) free(extra)

static inline struct config_generic *
find_setting(const char *name)
{
	struct config_generic **all = get_guc_variables();

	for (int i = 0; i < GetNumConfigOptions(); i++)
	{
		if (strcmp(all[i]->name, name) == 0)
			return all[i];
	}
	elog(ERROR, "setting \"%s\" does not exist", name);
}
#endif

/*
 * A holder may pass the waiters that it blocks.  Before 17 it can do so only
 * if it is willing to wait.  Where transaction_timeout does not exist,
 * TRANSACTION_TIMEOUT is a placeholder that must not be used.
 */
#if PG_VERSION_NUM >= 170000
#define NOWAIT_PASSES_WAITERS true
#define HAVE_TRANSACTION_TIMEOUT true
#define proc_lxid(proc) ((proc)->vxid.lxid)
#define lock_held_by_me(tag, mode) LockHeldByMe(tag, mode, false)
#else
#define NOWAIT_PASSES_WAITERS false
#define HAVE_TRANSACTION_TIMEOUT false
#define TRANSACTION_TIMEOUT MAX_TIMEOUTS
#define proc_lxid(proc) ((proc)->lxid)
#define lock_held_by_me(tag, mode) LockHeldByMe(tag, mode)
#endif

#if PG_VERSION_NUM >= 180000
#define lock_acquire(tag, mode, session, nowait, local)                        \
	LockAcquireExtended(tag, mode, session, nowait, true, local, false)
#define EXECUTOR_RUN_PARAMS                                                    \
	QueryDesc *query, ScanDirection direction, uint64 count
#define EXECUTOR_RUN_ARGS query, direction, count
#else
#define lock_acquire(tag, mode, session, nowait, local)                        \
	LockAcquireExtended(tag, mode, session, nowait, true, local)
#define EXECUTOR_RUN_PARAMS                                                    \
	QueryDesc *query, ScanDirection direction, uint64 count, bool once
#define EXECUTOR_RUN_ARGS query, direction, count, once
#endif

/* A process's index in allProcs.  It is below MaxBackends for a backend. */
#define proc_number(proc) ((int) ((proc) -ProcGlobal->allProcs))
#define proc_by_number(number) (&ProcGlobal->allProcs[number])

#endif /* DBCOORD_COMPAT_H */
