/*
 * timings.h
 *	  Distributions of durations, which many processes can add to.
 */
#ifndef DBCOORD_TIMINGS_H
#define DBCOORD_TIMINGS_H

#include "port/atomics.h"

#include "base/duration.h"

/* Two buckets for each doubling, from 1 microsecond to about 3 days. */
#define TIMING_BUCKETS 76

typedef struct SharedTimings
{
	pg_atomic_uint64 total;
	pg_atomic_uint64 max;
	pg_atomic_uint64 buckets[TIMING_BUCKETS];
} SharedTimings;

typedef struct Timings
{
	int64 count;
	Duration total;
	Duration max;
	int64 buckets[TIMING_BUCKETS];
} Timings;

/* Histograms show the bounds from 64 microseconds to 72 minutes, doubling. */
#define HISTOGRAM_FIRST_BOUND (INT64CONST(1) << 6)
#define HISTOGRAM_LAST_BOUND (INT64CONST(1) << 32)

extern void timings_clear(SharedTimings *shared);
extern void timings_add(SharedTimings *shared, Duration duration);
extern void timings_collect(SharedTimings *shared, Timings *sum);
extern double timings_percentile(const Timings *timings, int percent);
extern int64 timings_at_most(const Timings *timings, Duration bound);

#endif /* DBCOORD_TIMINGS_H */
