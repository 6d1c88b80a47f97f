/*
 * callsite.c
 *	  The shape of the statement that called us.
 *
 * Each running query has a silent frame in the server's stack of error contexts,
 * which an error unwinds at no cost to us.  SPI and every language push frames
 * too, so the stack also tells whether a function stands between a query and us,
 * or between the client and that query.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_class.h"
#include "catalog/pg_proc.h"
#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "tcop/pquery.h"
#include "utils/lsyscache.h"

#include "server/callsite.h"

/* Has the transaction run more than a client's query that touches no table? */
static bool saw_work;

static void
query_frame(void *query)
{
}

void
callsite_enter(ErrorContextCallback *frame, QueryDesc *query)
{
	*frame = (ErrorContextCallback){error_context_stack, query_frame, query};
	error_context_stack = frame;
}

void
callsite_leave(const ErrorContextCallback *frame)
{
	error_context_stack = frame->previous;
}

/* Is there no function from this frame down? */
static bool
is_clients(const ErrorContextCallback *frame)
{
	return frame == NULL ||
		   (frame->callback == ParamsErrorCallback && frame->previous == NULL);
}

/* The query that loaded the library while it ran has no frame. */
static const QueryDesc *
portal_query(void)
{
	return ActivePortal != NULL ? ActivePortal->queryDesc : NULL;
}

/* The query that itself calls the current function, or NULL. */
const QueryDesc *
callsite_query(void)
{
	if (is_clients(error_context_stack))
		return portal_query();
	return error_context_stack->callback == query_frame
			   ? error_context_stack->arg
			   : NULL;
}

/* Does any running query pass the test? */
bool
callsite_any_query(bool (*test)(const QueryDesc *query))
{
	for (const ErrorContextCallback *frame = error_context_stack; frame != NULL;
		 frame = frame->previous)
	{
		if (frame->callback == query_frame && test(frame->arg))
			return true;
	}
	return portal_query() != NULL && test(portal_query());
}

bool
query_writes(const QueryDesc *query)
{
	return query->operation != CMD_SELECT ||
		   query->plannedstmt->hasModifyingCTE;
}

/* With "targets", a scan for the rows to update or delete does not count. */
static bool
scans_table(PlanState *node, void *targets)
{
	switch (nodeTag(node->plan))
	{
		case T_SeqScan:
		case T_SampleScan:
		case T_IndexScan:
		case T_IndexOnlyScan:
		case T_BitmapHeapScan:
		case T_TidScan:
		case T_TidRangeScan:
		case T_ForeignScan:
		case T_CustomScan:
			if (targets == NULL ||
				!ExecRelationIsTargetRelation(targets,
											  ((Scan *) node->plan)->scanrelid))
				return true;
			break;
#ifdef MERGE_INSERT
		case T_ModifyTable: /* MERGE inserts because of a row that it missed */
			if (((ModifyTableState *) node)->mt_merge_subcommands &
				MERGE_INSERT)
				return true;
			break;
#endif
		default:
			break;
	}
	return planstate_tree_walker(node, scans_table, targets);
}

bool
query_reads_rows(const QueryDesc *query)
{
	return scans_table(query->planstate, NULL);
}

/* The server itself looks for newer versions of the rows that a query changes. */
bool
query_reads_other_rows(const QueryDesc *query)
{
	return scans_table(query->planstate, query->estate);
}

/* The one expression that a plan evaluates, or NULL if it does more. */
static Node *
sole_expression(const Plan *plan)
{
	Expr *target;

	if (plan->lefttree != NULL || plan->initPlan != NIL || plan->qual != NIL ||
		list_length(plan->targetlist) != 1)
		return NULL;
	target = linitial_node(TargetEntry, plan->targetlist)->expr;

	if (IsA(plan, Result))
		return (Node *) target;

	if (IsA(plan, FunctionScan) && IsA(target, Var))
	{
		List *functions = ((const FunctionScan *) plan)->functions;

		if (list_length(functions) == 1)
			return linitial_node(RangeTblFunction, functions)->funcexpr;
	}
	return NULL;
}

/*
 * Is the client's statement "SELECT f(...)" or "SELECT * FROM f(...)", where f
 * is this very call?  If so, the statement does nothing after we return.
 *
 * Only a client can open the unnamed portal, so no function is running above
 * it.  Comparing the nodes by address rules out one running below it.
 */
bool
callsite_is_bare(FunctionCallInfo fcinfo)
{
	Portal portal = ActivePortal;

	return portal != NULL && portal->strategy == PORTAL_ONE_SELECT &&
		   portal->name[0] == '\0' && portal->queryDesc != NULL &&
		   fcinfo->flinfo->fn_expr != NULL &&
		   fcinfo->flinfo->fn_expr ==
			   sole_expression(portal->queryDesc->plannedstmt->planTree);
}

static bool
names_table(const QueryDesc *query)
{
	ListCell *cell;

	foreach(cell, query->plannedstmt->rtable)
	{
		const RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind == RTE_RELATION && entry->relkind != RELKIND_VIEW)
			return true;
	}
	return false;
}

/* Is it volatile, and not one of ours that only takes something? */
static bool
may_work(Oid function, void *caller)
{
	static const char *const takers[] = {"coord_lock",
										 "coord_try_lock",
										 "coord_lock_many",
										 "coord_try_lock_many",
										 "coord_semaphore_acquire",
										 "coord_try_semaphore_acquire",
										 "coord_migrate_guard",
										 "coord_try_migrate_guard",
										 "coord_once"};
	Oid ours = ((FmgrInfo *) caller)->fn_oid;

	if (function == ours || func_volatile(function) != PROVOLATILE_VOLATILE)
		return false;
	if (get_func_namespace(function) != get_func_namespace(ours))
		return true;
	for (int i = 0; i < (int) lengthof(takers); i++)
	{
		if (strcmp(get_func_name(function), takers[i]) == 0)
			return false;
	}
	return true;
}

static bool
expression_works(Node *node, void *caller)
{
	return node != NULL &&
		   (check_functions_in_node(node, may_work, caller) ||
			expression_tree_walker(node, expression_works, caller));
}

/* Where a node that reads no table can have a volatile call, besides the usual. */
static void *
own_expressions(Plan *plan)
{
	switch (nodeTag(plan))
	{
		case T_Result:
			return ((Result *) plan)->resconstantqual;
		case T_FunctionScan:
			return ((FunctionScan *) plan)->functions;
		case T_TableFuncScan:
			return ((TableFuncScan *) plan)->tablefunc;
		case T_ValuesScan:
			return ((ValuesScan *) plan)->values_lists;
		case T_NestLoop:
		case T_MergeJoin:
		case T_HashJoin:
			return ((Join *) plan)->joinqual;
		case T_Limit:
			return list_make2(((Limit *) plan)->limitOffset,
							  ((Limit *) plan)->limitCount);
		default:
			return NULL;
	}
}

static bool
plan_works(PlanState *node, void *caller)
{
	return expression_works((Node *) node->plan->targetlist, caller) ||
		   expression_works((Node *) node->plan->qual, caller) ||
		   expression_works(own_expressions(node->plan), caller) ||
		   planstate_tree_walker(node, plan_works, caller);
}

/*
 * Is the transaction so far one statement of the client's, which touches no table
 * and calls nothing that could work?  Only a pipeline can then add to it.
 */
bool
callsite_is_alone(FunctionCallInfo fcinfo)
{
	const QueryDesc *query;

	if (IsTransactionBlock() || saw_work ||
		(MyXactFlags & XACT_FLAGS_PIPELINING) != 0)
		return false;

	query = callsite_query();
	return query != NULL &&
		   (is_clients(error_context_stack) ||
			is_clients(error_context_stack->previous)) &&
		   query->dest->mydest != DestIntoRel &&
		   query->dest->mydest != DestTransientRel && !names_table(query) &&
		   !plan_works(query->planstate, fcinfo->flinfo);
}

/*
 * A statement begins, which is a utility if "query" is NULL.  What runs with no
 * portal is a deferred trigger, and part of the commit.
 */
void
callsite_next_statement(const QueryDesc *query)
{
	if (saw_work || ActivePortal == NULL)
		return;
	if (is_clients(error_context_stack))
		saw_work = (MyXactFlags & XACT_FLAGS_PIPELINING) != 0;
	else
		saw_work = query != NULL && names_table(query);
}

bool
callsite_saw_work(void)
{
	return saw_work;
}

void
callsite_forget_work(void)
{
	saw_work = false;
}

/*
 * A cursor's locks go to the transaction or savepoint that declared it.  As the
 * cursor's own, they would go if it failed later, while what was written under
 * them stayed.  As those of a FETCH's savepoint, they could go while the cursor
 * had yet to return their rows.
 */
ResourceOwner
callsite_lock_owner(void)
{
	if (ActivePortal != NULL && CurrentResourceOwner == ActivePortal->resowner)
		return ResourceOwnerGetParent(CurrentResourceOwner);
	return CurTransactionResourceOwner;
}
