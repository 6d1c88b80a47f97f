/*
 * report.h
 *	  Telling users who has the lock that they want.
 */
#ifndef DBCOORD_REPORT_H
#define DBCOORD_REPORT_H

#include "core/acquire.h"

/* The reason of an error, in the field that drivers expose for constraints. */
#define errreason(reason) err_generic_string(PG_DIAG_CONSTRAINT_NAME, reason)

extern char *describe_blockers(const LOCKTAG *tag, List *blockers);
extern char *describe_refusal(const Episode *episode);
extern void report_not_acquired(const Request *request, Outcome outcome);
extern void warn_not_released(const char *what, const LOCKTAG *tag,
							  LOCKMODE mode);

#endif /* DBCOORD_REPORT_H */
