/*
 * settle.h
 *	  Completing jobs for a statement that needs them, or for a guard's release.
 */
#ifndef DBCOORD_DDL_SETTLE_H
#define DBCOORD_DDL_SETTLE_H

#include "datatype/timestamp.h"
#include "fmgr.h"

#include "plan/statement.h"

extern void settle_missing_indexes(const Node *node,
								   const Statement *statement);
extern void settle_dropped_indexes(const Statement *statement);
extern void settle_statement(const Node *node, const Statement *statement);
extern void settle_recheck(const Node *node, const Statement *statement);
extern void settle_query(Query *query);
extern void settle_release(FunctionCallInfo fcinfo, int64 key,
						   TimestampTz since);

#endif /* DBCOORD_DDL_SETTLE_H */
