/*
 * protect.h
 *	  Refusing a lock that would protect nothing.
 */
#ifndef DBCOORD_PROTECT_H
#define DBCOORD_PROTECT_H

#include "executor/execdesc.h"

#include "core/call.h"

#define HINT_BEGIN_OR_SESSION "Take it after BEGIN, or pass session => true."

extern void protect_refuse_at_commit(const char *what, const char *hint);
extern void protect_commit_callers_work(void);
extern void protect_check_snapshot(const Call *call);
extern void protect_before_read(void);

extern void protect_before_query(const QueryDesc *query);
extern void protect_before_utility(const Node *statement);
extern void protect_before_commit(void);
extern void protect_after_transaction(void);

#endif /* DBCOORD_PROTECT_H */
