/*
 * concurrent.h
 *	  Statements with CONCURRENTLY, under pacing.
 */
#ifndef DBCOORD_DDL_CONCURRENT_H
#define DBCOORD_DDL_CONCURRENT_H

#include "plan/statement.h"

extern void leftover_clear_for_index(const UtilityCall *call);
extern void concurrent_run(const UtilityCall *call);

#endif /* DBCOORD_DDL_CONCURRENT_H */
