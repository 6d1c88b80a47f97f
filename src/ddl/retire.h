/*
 * retire.h
 *	  DROP INDEX that blocks nobody, and leaves no query without an index.
 */
#ifndef DBCOORD_DDL_RETIRE_H
#define DBCOORD_DDL_RETIRE_H

#include "plan/statement.h"

extern bool retire_run(const UtilityCall *call, bool undoable);
extern void retire_now(void);

#endif /* DBCOORD_DDL_RETIRE_H */
