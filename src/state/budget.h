/*
 * budget.h
 *	  Keeping greedy connections from filling the server's lock table.
 */
#ifndef DBCOORD_BUDGET_H
#define DBCOORD_BUDGET_H

#include "server/shmem.h"

extern const SharedPart budget_part;

extern void budget_check(void);
extern void budget_adjust(int locks_held);
extern int budget_limit(void);
extern int budget_used(void);

#endif /* DBCOORD_BUDGET_H */
