/*
 * scopes.h
 *	  Each scope's statistics, together with what is held and awaited now.
 */
#ifndef DBCOORD_SCOPES_H
#define DBCOORD_SCOPES_H

#include "nodes/pg_list.h"

#include "state/stats.h"

typedef struct Gauge
{
	int64 count;
	Duration oldest;
} Gauge;

typedef struct ScopeReport
{
	const char *datname; /* NULL for the overflow row */
	const char *scope;	 /* in the database's encoding */
	const ScopeStats *stats;
	Gauge holding;
	Gauge waiting;
} ScopeReport;

/* For all databases, whatever the caller may see. */
typedef struct ScopeUsage
{
	int scopes;
	int64 overflow_calls;
} ScopeUsage;

static inline void
gauge_add(Gauge *gauge, Duration age)
{
	gauge->count++;
	gauge->oldest = Max(gauge->oldest, age);
}

extern List *scope_reports(ScopeUsage *usage);

#endif /* DBCOORD_SCOPES_H */
