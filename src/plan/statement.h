/*
 * statement.h
 *	  What pacing makes of a statement, and which tables it names.
 */
#ifndef DBCOORD_PLAN_STATEMENT_H
#define DBCOORD_PLAN_STATEMENT_H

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
	TREAT_UNWATCHED,  /* the same, and the watch's signals would disturb it */
	TREAT_PACED,	  /* may queue for a lock that stalls traffic */
	TREAT_CONCURRENT, /* waits long, but stalls nobody */
} Treatment;

typedef struct Statement
{
	Treatment treatment;
	List *tables;	 /* the RangeVars that it names and locks */
	bool locks_more; /* it may lock tables that it does not name */
} Statement;

static inline void
utility_run(const UtilityCall *call)
{
	call->next(call->statement, call->query, call->read_only_tree,
			   call->context, call->params, call->environment, call->dest,
			   call->completion);
}

extern Statement statement_classify(Node *node, bool outside_block);
extern bool statement_moves_columns(const Node *node);
extern bool statement_can_be_blocked(const Statement *statement);
extern List *statement_tables(const Statement *statement);
extern PartitionCmd *statement_concurrent_detach(const Node *node);
extern bool utility_run_copy(void *call);
extern UtilityCall statement_copy(const UtilityCall *call);

#endif /* DBCOORD_PLAN_STATEMENT_H */
