/*
 * pace.h
 *	  DDL that does not stall live traffic while it waits for a lock.
 */
#ifndef DBCOORD_PACE_H
#define DBCOORD_PACE_H

#include "base/compat.h"
#include "features/pace_stmt.h"

extern void pace_statement(const UtilityCall *call);
extern void pace_query_run(ExecutorRun_hook_type next, EXECUTOR_RUN_PARAMS);
extern void pace_query_finish(ExecutorFinish_hook_type next, QueryDesc *query);

#endif /* DBCOORD_PACE_H */
