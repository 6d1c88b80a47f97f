/*
 * scans.h
 *	  The tables of which a query reads more, the more they hold.
 */
#ifndef DBCOORD_PLAN_SCANS_H
#define DBCOORD_PLAN_SCANS_H

#include "executor/execdesc.h"

extern List *scans_without_key(const QueryDesc *query);

#endif /* DBCOORD_PLAN_SCANS_H */
