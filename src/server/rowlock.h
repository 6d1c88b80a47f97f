/*
 * rowlock.h
 *	  Finding out which transactions are using a row.
 */
#ifndef DBCOORD_ROWLOCK_H
#define DBCOORD_ROWLOCK_H

#include "utils/rel.h"

#include "server/lockmgr.h"

/* The running transactions that have locked, updated or deleted a row. */
typedef struct RowUsers
{
	bool self;
	bool others;
	bool deleting;		  /* another has deleted it, and left no new version */
	LockRef end_of_other; /* if others: granted when one of them has ended */
} RowUsers;

extern LockRef end_of_transaction(TransactionId xid);
extern RowUsers row_users(Relation table, ItemPointer tid);

#endif /* DBCOORD_ROWLOCK_H */
