/*
 * compat.h
 *	  Every difference between PostgreSQL's versions that dbcoord meets.
 */
#ifndef DBCOORD_COMPAT_H
#define DBCOORD_COMPAT_H

#include "catalog/pg_database.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "commands/dbcommands.h" /* get_database_name, before 19 */
#include "executor/executor.h"
#include "lib/ilist.h"
#include "storage/latch.h"
#include "storage/proc.h"
#include "utils/acl.h"
#include "utils/backend_status.h"
#include "utils/guc_tables.h"
#include "utils/lsyscache.h"
#include "utils/timeout.h"
#if PG_VERSION_NUM >= 160000
#include "varatt.h"
#endif
#if PG_VERSION_NUM >= 170000
#include "storage/dsm_registry.h"
#endif
#if PG_VERSION_NUM >= 190000
#include "commands/sequence_xlog.h"
#endif

#if PG_VERSION_NUM < 140000 || PG_VERSION_NUM >= 200000
#error "dbcoord supports PostgreSQL 14 to 19"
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

#if PG_VERSION_NUM >= 160000
typedef dlist_node SharedLink;
#else
typedef SHM_QUEUE SharedLink;
#endif

#if PG_VERSION_NUM >= 150000
#define can_check_client() WaitEventSetCanReportClosed()
#define key_nulls_are_equal(node) ((node)->nulls_not_distinct)
#define deconstruct_foreign_key(row, count, own, referenced, equals)           \
	DeconstructFkConstraintRow(row, count, own, referenced, equals, NULL,      \
							   NULL, NULL, NULL)
#else
#define deconstruct_foreign_key(row, count, own, referenced, equals)           \
	DeconstructFkConstraintRow(row, count, own, referenced, equals, NULL, NULL)
#define key_nulls_are_equal(node) false
#define MarkGUCPrefixReserved(prefix) EmitWarningsOnPlaceholders(prefix)
#ifdef __linux__
#define can_check_client() true
#else
#define can_check_client() false
#endif
#endif

#if PG_VERSION_NUM >= 160000
#define APPLY_CHOOSES_INDEX true
#define relation_file(relation) ((relation)->rd_locator)
#define local_beentry(index) pgstat_get_local_beentry_by_index(index)
#define owns_database(db, role) object_ownercheck(DatabaseRelationId, db, role)
#define owns_table(table, role)                                                \
	object_ownercheck(RelationRelationId, table, role)
#define owns_schema(schema, role)                                              \
	object_ownercheck(NamespaceRelationId, schema, role)
#define may_execute(function, role)                                            \
	(object_aclcheck(ProcedureRelationId, function, role, ACL_EXECUTE) ==      \
	 ACLCHECK_OK)
#define guc_extra_alloc(size) guc_malloc(LOG, size)
#define guc_extra_free(extra) guc_free(extra)
#define find_setting(name) find_option(name, false, false, ERROR)
#else
#define APPLY_CHOOSES_INDEX false
#define relation_file(relation) ((relation)->rd_node)
#define local_beentry(index) pgstat_fetch_stat_local_beentry(index)
#define owns_database(db, role) pg_database_ownercheck(db, role)
#define owns_table(table, role) pg_class_ownercheck(table, role)
#define owns_schema(schema, role) pg_namespace_ownercheck(schema, role)
#define may_execute(function, role)                                            \
	(pg_proc_aclcheck(function, role, ACL_EXECUTE) == ACLCHECK_OK)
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
#define may_reindex(table, role)                                               \
	(pg_class_aclcheck(table, role, ACL_MAINTAIN) == ACLCHECK_OK)
#define rebuild_index(index, persistence, params)                              \
	reindex_index(NULL, index, false, persistence, params)
#define NOWAIT_PASSES_WAITERS true
#define HAVE_TRANSACTION_TIMEOUT true
#define proc_lxid(proc) ((proc)->vxid.lxid)
#define my_status_index() MyProcNumber
#define lock_held_by_me(tag, mode) LockHeldByMe(tag, mode, false)
#else
#define may_reindex(table, role) owns_table(table, role)
#define rebuild_index(index, persistence, params)                              \
	reindex_index(index, false, persistence, params)
#define NOWAIT_PASSES_WAITERS false
#define HAVE_TRANSACTION_TIMEOUT false
#define TRANSACTION_TIMEOUT MAX_TIMEOUTS
#define proc_lxid(proc) ((proc)->lxid)
#define my_status_index() (MyBackendId - 1)
#define lock_held_by_me(tag, mode) LockHeldByMe(tag, mode)
#endif

#if PG_VERSION_NUM >= 180000
#define constraint_is_enforced(form) ((form)->conenforced)
#define constraint_is_temporal(form) ((form)->conperiod)
#define key_is_temporal(node) ((node)->without_overlaps)
#define enforce_constraint(node) ((node)->is_enforced = true)
#define fast_path_slots() FastPathLockSlotsPerBackend()
#define init_range_table(estate, table, permissions)                           \
	ExecInitRangeTable(estate, table, permissions, bms_make_singleton(1))
#define lock_acquire(tag, mode, session, nowait, local)                        \
	LockAcquireExtended(tag, mode, session, nowait, true, local, false)
#define EXECUTOR_RUN_PARAMS                                                    \
	QueryDesc *query, ScanDirection direction, uint64 count
#define EXECUTOR_RUN_ARGS query, direction, count
#else
#define constraint_is_enforced(form) true
#define constraint_is_temporal(form) false
#define key_is_temporal(node) false
#define enforce_constraint(node) ((void) 0)
#define fast_path_slots() FP_LOCK_SLOTS_PER_BACKEND
#define init_range_table(estate, table, permissions)                           \
	ExecInitRangeTable(estate, table, permissions)
#define lock_acquire(tag, mode, session, nowait, local)                        \
	LockAcquireExtended(tag, mode, session, nowait, true, local)
#define EXECUTOR_RUN_PARAMS                                                    \
	QueryDesc *query, ScanDirection direction, uint64 count, bool once
#define EXECUTOR_RUN_ARGS query, direction, count, once
#endif

/* Give an EState one table to write, and the columns that an UPDATE sets. */
static inline void
init_result_table(EState *estate, RangeTblEntry *entry, Bitmapset *updated)
{
#if PG_VERSION_NUM >= 160000
	RTEPermissionInfo *permissions = makeNode(RTEPermissionInfo);

	permissions->relid = entry->relid;
	permissions->updatedCols = updated;
	entry->perminfoindex = 1;
	init_range_table(estate, list_make1(entry), list_make1(permissions));
#else
	entry->updatedCols = updated;
	ExecInitRangeTable(estate, list_make1(entry));
#endif
}

#if PG_VERSION_NUM >= 160000
#define init_recheck(epq, estate)                                              \
	EvalPlanQualInit(epq, estate, NULL, NIL, -1, NIL)
#else
#define init_recheck(epq, estate) EvalPlanQualInit(epq, estate, NULL, NIL, -1)
#endif

#if PG_VERSION_NUM >= 190000
#define define_unbuilt_index(table, statement)                                 \
	DefineIndex(NULL, table, statement, 0, 0, 0, -1, false, false, false,      \
				true, true)
#elif PG_VERSION_NUM >= 160000
#define define_unbuilt_index(table, statement)                                 \
	DefineIndex(table, statement, 0, 0, 0, -1, false, false, false, true, true)
#else
#define define_unbuilt_index(table, statement)                                 \
	DefineIndex(table, statement, 0, 0, 0, false, false, false, true, true)
#endif

#if PG_VERSION_NUM >= 190000
#define begin_index_scan(table, index, snapshot)                               \
	index_beginscan(table, index, snapshot, NULL, 0, 0, SO_NONE)
#elif PG_VERSION_NUM >= 180000
#define begin_index_scan(table, index, snapshot)                               \
	index_beginscan(table, index, snapshot, NULL, 0, 0)
#else
#define begin_index_scan(table, index, snapshot)                               \
	index_beginscan(table, index, snapshot, 0, 0)
#endif

#if PG_VERSION_NUM >= 190000
#define begin_table_scan(table, snapshot)                                      \
	table_beginscan(table, snapshot, 0, NULL, SO_NONE)
#define fill_index(table, index, info, parallel)                               \
	index_build(table, index, info, false, parallel, true)
#define domain_has_constraints(type) DomainHasConstraints(type, NULL)
#define PLANNER_PARAMS                                                         \
	Query *query, const char *text, int options, ParamListInfo params,         \
		ExplainState *explain
#define PLANNER_ARGS query, text, options, params, explain
#define WAIT_LINK waitLink
#define first_result_relation(plan)                                            \
	bms_next_member((plan)->resultRelationRelids, 0)
#define bool_setting(generic) (&(generic)->_bool)
#define int_setting(generic) (&(generic)->_int)
#define delete_without_waiting(table, tid, failure)                            \
	table_tuple_delete(table, tid, GetCurrentCommandId(true), 0, SnapshotAny,  \
					   InvalidSnapshot, false, failure)
#define named_segment(name, size, found)                                       \
	GetNamedDSMSegment(name, size, NULL, found, NULL)
#define new_tranche(name) LWLockNewTrancheId(name)
#define register_tranche(id, name) ((void) 0)
#define is_applying_changes()                                                  \
	(replorigin_xact_state.origin != InvalidReplOriginId)
#define ClusterStmt RepackStmt
#define T_ClusterStmt T_RepackStmt
#define clustered_table(statement)                                             \
	((statement)->relation ? (statement)->relation->relation : NULL)
#else
#define begin_table_scan(table, snapshot)                                      \
	table_beginscan(table, snapshot, 0, NULL)
#define fill_index(table, index, info, parallel)                               \
	index_build(table, index, info, false, parallel)
#define domain_has_constraints(type) DomainHasConstraints(type)
#define PLANNER_PARAMS                                                         \
	Query *query, const char *text, int options, ParamListInfo params
#define PLANNER_ARGS query, text, options, params
#define WAIT_LINK links
#define first_result_relation(plan)                                            \
	((plan)->resultRelations != NIL ? linitial_int((plan)->resultRelations) : 0)
#define bool_setting(generic) ((struct config_bool *) (generic))
#define int_setting(generic) ((struct config_int *) (generic))
StaticAssertDecl(offsetof(struct config_bool, gen) == 0 &&
					 offsetof(struct config_int, gen) == 0,
				 "a setting must begin with its generic part");
#define delete_without_waiting(table, tid, failure)                            \
	table_tuple_delete(table, tid, GetCurrentCommandId(true), SnapshotAny,     \
					   InvalidSnapshot, false, failure, false)
#if PG_VERSION_NUM >= 170000
#define named_segment(name, size, found)                                       \
	GetNamedDSMSegment(name, size, NULL, found)
#else
#define named_segment(name, size, found) ShmemInitStruct(name, size, found)
#endif
#define new_tranche(name) LWLockNewTrancheId()
#define register_tranche(id, name) LWLockRegisterTranche(id, name)
#define is_applying_changes() (replorigin_session_origin != InvalidRepOriginId)
#define clustered_table(statement) ((statement)->relation)
#endif

#endif /* DBCOORD_COMPAT_H */
