/*
 * hotlocks.c
 *	  The most waited-for locks, in bounded memory.
 *
 * This is the Space-Saving algorithm: a newcomer replaces the entry of least
 * weight and inherits that weight, so a lock with more than one in
 * HOT_LOCK_CAPACITY of all waits is always listed.  The counts that we report
 * leave out what was inherited, so they are never too high.
 *
 * Locking: one LWLock, taken only at the end of a wait.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "state/hotlocks.h"

typedef struct HotLocks
{
	LWLock lock;
	uint32 hashes[HOT_LOCK_CAPACITY]; /* apart, for a scan of few cache lines */
	int64 weights[HOT_LOCK_CAPACITY];
	HotLock entries[HOT_LOCK_CAPACITY];
} HotLocks;

static HotLocks *hot;

static Size
hotlocks_size(void)
{
	return sizeof(HotLocks);
}

static void
hotlocks_initialize(void *address)
{
	shmem_initialize_lock(&((HotLocks *) address)->lock);
}

static void
hotlocks_attach(void *address)
{
	hot = address;
}

const SharedPart hotlocks_part = {hotlocks_size, hotlocks_initialize,
								  hotlocks_attach};

static int
find_or_replace(const LOCKTAG *tag, Oid role, const Label *label)
{
	uint32 hash = LockTagHashCode(tag);
	int lightest = 0;

	for (int i = 0; i < HOT_LOCK_CAPACITY; i++)
	{
		const HotLock *entry = &hot->entries[i];

		if (hot->hashes[i] == hash && entry->waits > 0 && entry->role == role &&
			tag_equal(&entry->tag, tag))
			return i;
		if (hot->weights[i] < hot->weights[lightest])
			lightest = i;
	}

	hot->hashes[lightest] = hash;
	hot->entries[lightest] = (HotLock){*tag, MyDatabaseId, role, 0, 0, *label};
	return lightest;
}

void
hotlocks_count(const LOCKTAG *tag, const Label *label, Duration waited)
{
	int i;

	if (hot == NULL)
		return;

	LWLockAcquire(&hot->lock, LW_EXCLUSIVE);
	i = find_or_replace(tag, GetOuterUserId(), label);
	hot->weights[i]++;
	hot->entries[i].waits++;
	hot->entries[i].waited += waited;
	LWLockRelease(&hot->lock);
}

/* Copy all HOT_LOCK_CAPACITY entries, the free ones too. */
HotLock *
hotlocks_read(void)
{
	HotLock *copies = palloc(sizeof(hot->entries));

	LWLockAcquire(&hot->lock, LW_SHARED);
	memcpy(copies, hot->entries, sizeof(hot->entries));
	LWLockRelease(&hot->lock);
	return copies;
}

/* A NULL scope means all. */
void
hotlocks_forget(Oid database, const char *scope)
{
	LWLockAcquire(&hot->lock, LW_EXCLUSIVE);
	for (int i = 0; i < HOT_LOCK_CAPACITY; i++)
	{
		HotLock *entry = &hot->entries[i];

		if (entry->database == database &&
			(scope == NULL || strcmp(entry->label.scope, scope) == 0))
			entry->waits = hot->weights[i] = 0;
	}
	LWLockRelease(&hot->lock);
}
