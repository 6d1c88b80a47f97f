/*
 * timings.c
 *	  Distributions of durations, which many processes can add to.
 *
 * A bucket's bounds are at most a factor of 1.5 apart, so their harmonic mean
 * is within 20% of every value in it.  The last bucket has no upper bound.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "state/timings.h"

/* Upper bounds are inclusive, as Prometheus's are: 1, 2, 3, 4, 6, 8, 12, ... */
static int
bucket_of(Duration duration)
{
	uint64 below = Max(duration, 1) - 1;
	int octave;

	if (below < 2)
		return (int) below;
	octave = pg_leftmost_one_pos64(below);
	return Min(2 * octave + (int) (below >> (octave - 1) & 1),
			   TIMING_BUCKETS - 1);
}

static Duration
upper_bound(int bucket)
{
	if (bucket < 2)
		return bucket + 1;
	return (Duration) (3 + bucket % 2) << (bucket / 2 - 1);
}

void
timings_clear(SharedTimings *shared)
{
	pg_atomic_init_u64(&shared->total, 0);
	pg_atomic_init_u64(&shared->max, 0);
	for (int i = 0; i < TIMING_BUCKETS; i++)
		pg_atomic_init_u64(&shared->buckets[i], 0);
}

void
timings_add(SharedTimings *shared, Duration duration)
{
	uint64 max = pg_atomic_read_u64(&shared->max);

	while ((uint64) duration > max &&
		   !pg_atomic_compare_exchange_u64(&shared->max, &max, duration))
		;
	pg_atomic_fetch_add_u64(&shared->total, duration);
	pg_atomic_fetch_add_u64(&shared->buckets[bucket_of(duration)], 1);
}

void
timings_collect(SharedTimings *shared, Timings *sum)
{
	Duration max;

	for (int i = 0; i < TIMING_BUCKETS; i++)
	{
		int64 count = (int64) pg_atomic_read_u64(&shared->buckets[i]);

		sum->buckets[i] += count;
		sum->count += count;
	}
	sum->total += (Duration) pg_atomic_read_u64(&shared->total);
	max = (Duration) pg_atomic_read_u64(&shared->max);
	sum->max = Max(sum->max, max);
}

/* An estimate, by nearest rank, in microseconds. */
double
timings_percentile(const Timings *timings, int percent)
{
	int64 rank = (int64) ceil((double) timings->count * percent / 100);

	for (int i = 0; i < TIMING_BUCKETS - 1; i++)
	{
		rank -= timings->buckets[i];
		if (rank <= 0)
		{
			double low = i == 0 ? 1 : (double) upper_bound(i - 1) + 1;
			double high = (double) upper_bound(i);

			return Min(2 * low * high / (low + high), (double) timings->max);
		}
	}
	return (double) timings->max;
}

/* Exact if the bound is a power of two. */
int64
timings_at_most(const Timings *timings, Duration bound)
{
	int64 count = 0;

	for (int i = bucket_of(bound); i >= 0; i--)
		count += timings->buckets[i];
	return count;
}
