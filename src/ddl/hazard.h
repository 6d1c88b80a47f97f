/*
 * hazard.h
 *	  The early warning: statements that would stall a big, busy table.
 */
#ifndef DBCOORD_DDL_HAZARD_H
#define DBCOORD_DDL_HAZARD_H

#include "executor/execdesc.h"

#include "plan/advice.h"
#include "plan/statement.h"

/* These give NIL where there is nothing to look at afterwards. */
extern List *hazard_before_statement(const UtilityCall *call,
									 const Statement *statement);
extern List *hazard_before_query(const QueryDesc *query);
extern void hazard_after(List *baselines, Subject *subject, const char *why);

#endif /* DBCOORD_DDL_HAZARD_H */
