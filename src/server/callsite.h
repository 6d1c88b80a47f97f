/*
 * callsite.h
 *	  The shape of the statement that called us.
 */
#ifndef DBCOORD_CALLSITE_H
#define DBCOORD_CALLSITE_H

#include "executor/execdesc.h"
#include "fmgr.h"
#include "utils/resowner.h"

/* For the hooks: */
extern void callsite_enter(ErrorContextCallback *frame, QueryDesc *query);
extern void callsite_leave(const ErrorContextCallback *frame);
extern void callsite_next_statement(const QueryDesc *query);

extern const QueryDesc *callsite_query(void);
extern bool callsite_any_query(bool (*test)(const QueryDesc *query));
extern bool query_writes(const QueryDesc *query);
extern bool query_reads_rows(const QueryDesc *query);
extern bool query_reads_other_rows(const QueryDesc *query);

extern bool callsite_is_bare(FunctionCallInfo fcinfo);
extern bool callsite_is_alone(FunctionCallInfo fcinfo);
extern bool callsite_saw_work(void);
extern void callsite_forget_work(void);
extern ResourceOwner callsite_lock_owner(void);

#endif /* DBCOORD_CALLSITE_H */
