/*
 * dbcoord.c
 *	  Loading the library: every hook and callback, and the order of their work.
 *
 * All of it must work when the library is loaded in the middle of a statement,
 * and must cost next to nothing on a connection that holds no lock.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/objectaccess.h"
#include "fmgr.h"
#include "optimizer/planner.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "core/contention.h"
#include "core/grants.h"
#include "core/holds.h"
#include "core/protect.h"
#include "ddl/migration.h"
#include "ddl/trial.h"
#include "evict/evict.h"
#include "guard/settings.h"
#include "job/follow.h"
#include "job/helper.h"
#include "job/job.h"
#include "job/worker.h"
#include "lease/durable.h"
#include "pace/watch.h"
#include "server/callsite.h"
#include "state/budget.h"
#include "state/config.h"
#include "state/duty.h"
#include "state/hotlocks.h"
#include "state/rollbacks.h"
#include "state/runlog.h"
#include "state/vacancy.h"
#include "state/writers.h"

PG_MODULE_MAGIC;

extern PGDLLEXPORT void _PG_init(void);

static const SharedPart *const shared_parts[] = {
	&holdinfo_part, &budget_part, &waiters_part, &stats_part,	&hotlocks_part,
	&events_part,	&duty_part,	  &vacancy_part, &writers_part, &rollbacks_part,
};

static planner_hook_type next_planner;
static ExecutorRun_hook_type next_executor_run;
static ExecutorFinish_hook_type next_executor_finish;
static ProcessUtility_hook_type next_process_utility;
static object_access_hook_type next_object_access;
static emit_log_hook_type next_emit_log;

/* The statement may have released locks or reset settings behind our back. */
static void
after_statement(void)
{
	if (IsInParallelMode())
		return;
	holds_reconcile();
	guard_settings_follow();
	guard_settings_refresh();
}

static PlannedStmt *
on_planner(PLANNER_PARAMS)
{
	if (unlikely(jobs_have_own()))
		migration_plan(query);
	return next_planner(PLANNER_ARGS);
}

/* ExecutorRun's arguments. */
typedef struct QueryCall
{
	QueryDesc *query;
	ScanDirection direction;
	uint64 count;
	bool once; /* not passed by every version */
} QueryCall;

static void
run_query(const void *arg)
{
	const QueryCall *call = arg;
	QueryDesc *query = call->query;
	ScanDirection direction = call->direction;
	uint64 count = call->count;
	bool once pg_attribute_unused() = call->once;

	next_executor_run(EXECUTOR_RUN_ARGS);
}

static void
on_executor_run(EXECUTOR_RUN_PARAMS)
{
	ErrorContextCallback frame;

	config_require();
	if (!query->already_executed)
		callsite_next_statement(query);
	protect_before_query(query);
	callsite_enter(&frame, query);
	guard_settings_refresh(); /* it may call set_config */
	if (unlikely(watch_is_on()))
		migration_query(run_query, &(QueryCall){EXECUTOR_RUN_ARGS}, query);
	else
		next_executor_run(EXECUTOR_RUN_ARGS);
	callsite_leave(&frame);
	after_statement();
}

static void
finish_query(const void *arg)
{
	next_executor_finish(((const QueryCall *) arg)->query);
}

/* Here run AFTER triggers, constraint checks, and WITH queries left unread. */
static void
on_executor_finish(QueryDesc *query)
{
	ErrorContextCallback frame;

	callsite_enter(&frame, query);
	if (unlikely(watch_is_on()) && query_writes(query))
		migration_query(finish_query, &(QueryCall){query}, query);
	else
		next_executor_finish(query);
	callsite_leave(&frame);
}

static bool
discards_all(const Node *node)
{
	return IsA(node, DiscardStmt) &&
		   ((const DiscardStmt *) node)->target == DISCARD_ALL;
}

static bool
resets_all(const Node *node)
{
	return IsA(node, VariableSetStmt) &&
		   ((const VariableSetStmt *) node)->kind == VAR_RESET_ALL;
}

static void
on_process_utility(PlannedStmt *statement, const char *query,
				   bool read_only_tree, ProcessUtilityContext context,
				   ParamListInfo params, QueryEnvironment *environment,
				   DestReceiver *dest, QueryCompletion *completion)
{
	const UtilityCall call = {next_process_utility, statement, query,
							  read_only_tree,		context,   params,
							  environment,			dest,	   completion};
	const Node *node = statement->utilityStmt;
	bool discard = discards_all(node);
	bool reset = discard || resets_all(node);

	callsite_next_statement(NULL);
	protect_before_utility(node);

	/* COMMIT and its kin have callbacks, and may find the transaction aborted. */
	if (IsA(node, TransactionStmt))
	{
		bool commits_prepared = ((const TransactionStmt *) node)->kind ==
								TRANS_STMT_COMMIT_PREPARED;

		utility_run(&call);

		/* A restart has ended the worker that was waiting for this. */
		if (commits_prepared)
		{
			PushActiveSnapshot(GetTransactionSnapshot());
			jobs_resume(false);
			PopActiveSnapshot();
		}
		return;
	}

	config_require();

	/* Note what a rollback has uncovered, before a SET can hide it. */
	if (IsA(node, VariableSetStmt))
		guard_settings_refresh();
	if (IsA(node, LockStmt) && strcmp(application_name, "pg_dump") == 0)
		jobs_warn_of_dump(((const LockStmt *) node)->relations);
	if (discard)
		holds_doubt(DOUBT_ALL);

	if (unlikely(watch_is_on()))
		migration_utility(&call);
	else
		utility_run(&call);

	if (reset)
		guard_settings_after_reset_all();
	after_statement();
}

/* The executor reports each function when it first prepares to call it. */
static void
on_object_access(ObjectAccessType access, Oid class, Oid object, int sub,
				 void *arg)
{
	if (access == OAT_FUNCTION_EXECUTE &&
		(object == F_PG_ADVISORY_UNLOCK_INT8 ||
		 object == F_PG_ADVISORY_UNLOCK_INT4_INT4 ||
		 object == F_PG_ADVISORY_UNLOCK_SHARED_INT8 ||
		 object == F_PG_ADVISORY_UNLOCK_SHARED_INT4_INT4 ||
		 object == F_PG_ADVISORY_UNLOCK_ALL))
		holds_doubt(object == F_PG_ADVISORY_UNLOCK_ALL ? DOUBT_ALL
													   : DOUBT_SOME);

	if (next_object_access != NULL)
		next_object_access(access, class, object, sub, arg);

	/* Last, as it makes the new object visible, which hooks do not expect. */
	if (access == OAT_POST_CREATE && sub == 0)
		trial_note_created(class, object);
}

static void
on_emit_log(ErrorData *error)
{
	holdlimit_explain(error);
	evict_explain(error);
	watch_explain(error);
	runlog_note_error(error);
	if (next_emit_log != NULL)
		next_emit_log(error);
}

static void
on_transaction_event(XactEvent event, void *arg)
{
	if (event != XACT_EVENT_PRE_COMMIT && event != XACT_EVENT_PRE_PREPARE)
		return;
	watch_before_commit();
	protect_before_commit();
	lease_before_commit();
}

/* Out of line, or each of its caller's many idle calls would set up its frame. */
static pg_noinline void
after_transaction(bool commit)
{
	holds_after_transaction();
	guard_settings_after_transaction();
	lease_after_transaction();
	protect_after_transaction();
	watch_after_transaction();
	if (!commit)
		helper_withdraw_since(TopSubTransactionId);
	helper_after_transaction();
	worker_after_transaction();
}

/* Likewise. */
static pg_noinline void
after_subabort(void)
{
	holds_after_subabort(GetCurrentSubTransactionId());
	helper_withdraw_since(GetCurrentSubTransactionId());
	guard_settings_follow();
}

/* Unlike the transaction callbacks, this runs once the locks are released. */
static void
on_resource_release(ResourceReleasePhase phase, bool commit, bool top_level,
					void *arg)
{
	if (phase != RESOURCE_RELEASE_AFTER_LOCKS)
		return;

	if (top_level && CurrentResourceOwner == TopTransactionResourceOwner)
		after_transaction(commit);
	else if (!commit && !top_level &&
			 CurrentResourceOwner == CurTransactionResourceOwner &&
			 IsSubTransaction())
		after_subabort();
}

static void
on_first_use(void)
{
	jobs_resume(false);
}

static void
on_exit_with_shared_memory(void)
{
	contention_at_exit();
	holdlimit_at_exit();
	holds_at_exit();
}

void
_PG_init(void)
{
	config_require();
	shmem_define(shared_parts, lengthof(shared_parts), on_first_use,
				 on_exit_with_shared_memory);

	next_planner = planner_hook ? planner_hook : standard_planner;
	planner_hook = on_planner;
	next_executor_run =
		ExecutorRun_hook ? ExecutorRun_hook : standard_ExecutorRun;
	ExecutorRun_hook = on_executor_run;
	next_executor_finish =
		ExecutorFinish_hook ? ExecutorFinish_hook : standard_ExecutorFinish;
	ExecutorFinish_hook = on_executor_finish;
	next_process_utility =
		ProcessUtility_hook ? ProcessUtility_hook : standard_ProcessUtility;
	ProcessUtility_hook = on_process_utility;
	next_object_access = object_access_hook;
	object_access_hook = on_object_access;
	next_emit_log = emit_log_hook;
	emit_log_hook = on_emit_log;

	RegisterXactCallback(on_transaction_event, NULL);
	RegisterResourceReleaseCallback(on_resource_release, NULL);
	CacheRegisterRelcacheCallback(policy_invalidate, 0);
	CacheRegisterRelcacheCallback(grants_invalidate, 0);
	CacheRegisterSyscacheCallback(AUTHOID, grants_invalidate_roles, 0);
}
