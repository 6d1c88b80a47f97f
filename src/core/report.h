/*
 * report.h
 *	  Telling users who has the lock that they want.
 */
#ifndef DBCOORD_REPORT_H
#define DBCOORD_REPORT_H

#include "core/call.h"

/* The reason of an error, in the field that drivers expose for constraints. */
#define errreason(reason) err_generic_string(PG_DIAG_CONSTRAINT_NAME, reason)

/* The words in which a call's 55P03 differs from others. */
typedef struct Refusal
{
	const char *verb; /* could not VERB SUBJECT */
	const char *subject;
	Duration timeout;

	/* NULL for those of a lock: */
	const char *obstacle; /* OBSTACLE is held by ... */
	const char *hint;
	const char *reason;
} Refusal;

/* An error or a warning that is yet to be raised. */
typedef struct Complaint
{
	int sqlstate;
	const char *message;
	const char *detail;
	const char *hint;
	const char *reason;
} Complaint;

extern void report_complaint(int level, Complaint complaint);
extern void reword_error(ErrorData *error, Complaint complaint);

extern char *describe_blockers(const LOCKTAG *tag, List *blockers);
extern char *describe_obstacle(const Contention *contention);
extern Complaint word_refusal(const Contention *contention, Outcome outcome,
							  Refusal words);
extern void report_refusal(const Contention *contention, Outcome outcome,
						   Refusal words);
extern void warn_not_released(const char *what, const LOCKTAG *tag,
							  LOCKMODE mode);

#endif /* DBCOORD_REPORT_H */
