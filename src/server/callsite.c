/*
 * callsite.c
 *	  The shape of the statement that called us.
 */
#include "postgres.h"

#include "access/xact.h"
#include "tcop/pquery.h"

#include "server/callsite.h"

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

/* Will the transaction commit as soon as we return? */
bool
callsite_is_whole_transaction(FunctionCallInfo fcinfo)
{
	return !IsTransactionBlock() && callsite_is_bare(fcinfo);
}
