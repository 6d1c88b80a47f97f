/*
 * hazard.h
 *	  The check and the early warning: what would stall a big, busy table.
 */
#ifndef DBCOORD_DDL_HAZARD_H
#define DBCOORD_DDL_HAZARD_H

#include "executor/execdesc.h"

#include "plan/advice.h"
#include "plan/statement.h"

extern List *hazard_before_statement(const Node *node, Statement statement);
extern void hazard_after_statement(List *baselines, Subject *subject,
								   const char *why);
extern void hazard_after_query(const QueryDesc *query, Subject *subject);
extern void hazard_of_job(Oid table, const char *definition);

#endif /* DBCOORD_DDL_HAZARD_H */
