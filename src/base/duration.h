/*
 * duration.h
 *	  Lengths of time and deadlines.
 */
#ifndef DBCOORD_DURATION_H
#define DBCOORD_DURATION_H

#include <math.h>

#include "utils/timestamp.h"

/* Microseconds, like the difference of two timestamps. */
typedef int64 Duration;

#define MSEC INT64CONST(1000)
#define FOREVER PG_INT64_MAX
#define NO_DEADLINE DT_NOEND

/* About 31 years: a timestamp cannot overflow by adding it. */
#define MAX_DURATION_MS 1e12

/* -1 means FOREVER.  Rounds up, so that only 0 means "do not wait". */
static inline Duration
duration_from_ms(double ms)
{
	if (ms < 0 || ms > MAX_DURATION_MS)
		return FOREVER;
	return (Duration) ceil(ms * MSEC);
}

static inline double
duration_to_ms(Duration duration)
{
	return (double) duration / MSEC;
}

/* Never negative, even if the clock was set back. */
static inline Duration
duration_between(TimestampTz start, TimestampTz end)
{
	return Max(end - start, 0);
}

static inline TimestampTz
deadline_after(TimestampTz start, Duration timeout)
{
	return timeout == FOREVER ? NO_DEADLINE : start + timeout;
}

/* For messages. */
static inline char *
duration_text(Duration duration)
{
	if (duration < 1000 * MSEC)
		return psprintf("%.1f ms", duration_to_ms(duration));
	return psprintf("%.1f s", duration_to_ms(duration) / 1000);
}

#endif /* DBCOORD_DURATION_H */
