/*
 * transaction.h
 *	  Ending and looking into the current transaction.
 */
#ifndef DBCOORD_TRANSACTION_H
#define DBCOORD_TRANSACTION_H

#include "fmgr.h"

#define CACHED_SUBXIDS 64

/* Returns whether what it has done is to be kept. */
typedef bool (*TransactionWork)(void *arg);

extern ErrorData *subtransaction_try(TransactionWork work, void *arg);
extern bool error_is_interruption(const ErrorData *error);
extern void setting_override(const char *name, const char *value);

extern void procedure_begin(FunctionCallInfo fcinfo, const char *name,
							const char *hint);
extern void procedure_commit(void);
extern void procedure_end(void);

extern uint32 transaction_number(void);
extern int transaction_subxids(void);

#endif /* DBCOORD_TRANSACTION_H */
