/*
 * migration.h
 *	  What becomes of each statement under pacing.
 */
#ifndef DBCOORD_DDL_MIGRATION_H
#define DBCOORD_DDL_MIGRATION_H

#include "executor/execdesc.h"

#include "plan/statement.h"

extern void migration_utility(const UtilityCall *call);
extern void migration_query(void (*run)(const void *arg), const void *arg,
							const QueryDesc *query);
extern void migration_plan(Query *query);

#endif /* DBCOORD_DDL_MIGRATION_H */
