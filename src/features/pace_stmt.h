/*
 * pace_stmt.h
 *	  Which statements are paced.
 */
#ifndef DBCOORD_PACE_STMT_H
#define DBCOORD_PACE_STMT_H

#include "tcop/utility.h"

/* A utility statement on its way through the hooks. */
typedef struct UtilityCall
{
	ProcessUtility_hook_type next;
	PlannedStmt *statement;
	const char *query;
	bool read_only_tree;
	ProcessUtilityContext context;
	ParamListInfo params;
	QueryEnvironment *environment;
	DestReceiver *dest;
	QueryCompletion *completion;
} UtilityCall;

typedef enum Treatment
{
	TREAT_PLAIN,	  /* runs under lock_timeout as ever */
	TREAT_BOUNDED,	  /* the same, unless the transaction blocks others */
	TREAT_PACED,	  /* may queue for a lock that stalls traffic */
	TREAT_CONCURRENT, /* waits long, but stalls nobody */
} Treatment;

static inline void
utility_run(const UtilityCall *call)
{
	call->next(call->statement, call->query, call->read_only_tree,
			   call->context, call->params, call->environment, call->dest,
			   call->completion);
}

extern Treatment pace_treatment(const UtilityCall *call);
extern Oid pace_find_relation(const RangeVar *name);

#endif /* DBCOORD_PACE_STMT_H */
