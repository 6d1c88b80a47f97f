/*
 * writers.c
 *	  Which transactions last wrote while they held a lock.
 *
 * A holder notes its transaction id before it commits or prepares, and so before
 * the next holder looks.  Exclusive holders end one after another: a snapshot
 * that sees the last sees them all.  Of other holders, and of locks that have lost
 * their bucket, we keep only the highest id and suspect every id up to it.  So
 * an answer can be a false alarm, but never a false assurance.
 *
 * Every backend may hold the root of a hierarchy at once, so the modes that can
 * be shared are spread over stripes.
 *
 * Locking: a spinlock for each bucket.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "storage/procarray.h"
#include "storage/spin.h"

#include "server/process.h"
#include "state/writers.h"

#define BUCKETS 8192 /* for exclusive holders, and again for all others */
#define STRIPES 8

typedef struct Bucket
{
	slock_t mutex;
	uint64 lock; /* the hash of a tag, a mode and a stripe */
	FullTransactionId writer;
	FullTransactionId displaced; /* the highest writer of other locks */
} Bucket;

static Bucket *buckets;

static Size
writers_size(void)
{
	return sizeof(Bucket) * BUCKETS * 2;
}

static void
writers_initialize(void *address)
{
	for (int i = 0; i < BUCKETS * 2; i++)
		SpinLockInit(&((Bucket *) address)[i].mutex);
}

static void
writers_attach(void *address)
{
	buckets = address;
}

const SharedPart writers_part = {writers_size, writers_initialize,
								 writers_attach};

static int
stripes_of(LOCKMODE mode)
{
	return mode == MODE_EXCLUSIVE ? 1 : STRIPES;
}

static Bucket *
bucket_for(const LOCKTAG *tag, LOCKMODE mode, int stripe, uint64 *lock)
{
	*lock = hash_bytes_extended((const unsigned char *) tag, sizeof(LOCKTAG),
								mode * STRIPES + stripe);
	return &buckets[*lock % BUCKETS + (mode == MODE_EXCLUSIVE ? 0 : BUCKETS)];
}

void
writers_note(const LOCKTAG *tag, LOCKMODE mode, FullTransactionId writer)
{
	uint64 lock;
	Bucket *bucket;

	if (buckets == NULL)
		return;

	bucket = bucket_for(tag, mode, my_proc_number() % stripes_of(mode), &lock);
	SpinLockAcquire(&bucket->mutex);
	if (bucket->lock != lock)
		bucket->displaced.value =
			Max(bucket->displaced.value, bucket->writer.value);
	else if (mode != MODE_EXCLUSIVE)
		writer.value = Max(writer.value, bucket->writer.value);
	bucket->lock = lock;
	bucket->writer = writer;
	SpinLockRelease(&bucket->mutex);
}

/* Does the snapshot hide this transaction, or an older one that has ended since? */
static bool
hides(Snapshot snapshot, FullTransactionId writer, bool or_older)
{
	TransactionId xid = XidFromFullTransactionId(writer);

	if (TransactionIdPrecedes(xid, snapshot->xmin) ||
		ReadNextFullTransactionId().value - writer.value > MaxTransactionId / 2)
		return false;

	for (uint32 i = 0; i < snapshot->xcnt; i++)
	{
		TransactionId open = snapshot->xip[i];

		if (open == xid || (or_older && TransactionIdPrecedes(open, xid) &&
							!TransactionIdIsInProgress(open)))
			return true;
	}
	return TransactionIdFollowsOrEquals(xid, snapshot->xmax);
}

static bool
hides_holder(Snapshot snapshot, const LOCKTAG *tag, LOCKMODE mode, int stripe)
{
	uint64 lock;
	Bucket *bucket = bucket_for(tag, mode, stripe, &lock);
	Bucket seen;

	SpinLockAcquire(&bucket->mutex);
	seen = *bucket;
	SpinLockRelease(&bucket->mutex);
	return (seen.lock == lock &&
			hides(snapshot, seen.writer, mode != MODE_EXCLUSIVE)) ||
		   hides(snapshot, seen.displaced, true);
}

/*
 * May the snapshot hide what a conflicting holder wrote?  The caller has the
 * lock.  If it waited for a holder that leaves no note, any writer is suspect.
 */
bool
writers_hidden(const LOCKTAG *tag, LOCKMODE mode, Snapshot snapshot,
			   bool unrecorded)
{
	static const LOCKMODE modes[] = {MODE_EXCLUSIVE, MODE_SHARED,
									 MODE_INTENT_EXCLUSIVE, MODE_INTENT_SHARED};

	if (unrecorded)
	{
		FullTransactionId newest = ReadNextFullTransactionId();

		FullTransactionIdRetreat(&newest);
		return hides(snapshot, newest, true);
	}

	for (int i = 0; buckets != NULL && i < (int) lengthof(modes); i++)
	{
		for (int stripe = 0; stripe < stripes_of(modes[i]) &&
							 DoLockModesConflict(mode, modes[i]);
			 stripe++)
		{
			if (hides_holder(snapshot, tag, modes[i], stripe))
				return true;
		}
	}
	return false;
}
