/*
 * rollbacks.c
 *	  The migrations that were rolled back at the limit in the last minute.
 *
 * Locking: one LWLock.  "expires" may be read without it, to see that there is
 * nothing to look for.
 */
#include "postgres.h"

#include "mb/pg_wchar.h"
#include "miscadmin.h"

#include "state/rollbacks.h"

#define CAPACITY 16
#define REMEMBERED_FOR (60000 * MSEC)

typedef struct Rollback
{
	Oid database;
	Oid role; /* the words are for nobody else */
	uint64 fingerprint;
	Duration limit;
	volatile Instant expires;
	char message[512];
	char hint[4096];
} Rollback;

typedef struct Rollbacks
{
	LWLock lock;
	int newest;
	Rollback entries[CAPACITY];
} Rollbacks;

static Rollbacks *rollbacks;

static Size
rollbacks_size(void)
{
	return sizeof(Rollbacks);
}

static void
rollbacks_initialize(void *address)
{
	shmem_initialize_lock(&((Rollbacks *) address)->lock);
}

static void
rollbacks_attach(void *address)
{
	rollbacks = address;
}

const SharedPart rollbacks_part = {rollbacks_size, rollbacks_initialize,
								   rollbacks_attach};

static void
copy_text(char *to, const char *from, int size)
{
	strlcpy(to, from, pg_mbcliplen(from, (int) strlen(from), size - 1) + 1);
}

void
rollbacks_remember(uint64 fingerprint, Duration limit, const char *message,
				   const char *hint)
{
	Rollback entry = {MyDatabaseId, GetSessionUserId(), fingerprint, limit,
					  deadline_after(REMEMBERED_FOR)};

	if (rollbacks == NULL)
		return;
	copy_text(entry.message, message, sizeof(entry.message));

	/* The lines after the first are SQL, and a part of that would be harmful. */
	if (strlen(hint) >= sizeof(entry.hint))
		hint = pnstrdup(hint, strcspn(hint, "\n"));
	copy_text(entry.hint, hint, sizeof(entry.hint));

	LWLockAcquire(&rollbacks->lock, LW_EXCLUSIVE);
	rollbacks->newest = (rollbacks->newest + 1) % CAPACITY;
	rollbacks->entries[rollbacks->newest] = entry;
	LWLockRelease(&rollbacks->lock);
}

/* Was this migration rolled back at this limit or a higher one? */
bool
rollbacks_find(uint64 fingerprint, Duration limit, const char **message,
			   const char **hint)
{
	Instant now = instant_now();
	bool found = false;

	if (rollbacks == NULL ||
		rollbacks->entries[rollbacks->newest].expires <= now)
		return false;

	LWLockAcquire(&rollbacks->lock, LW_SHARED);
	for (int i = 0; !found && i < CAPACITY; i++)
	{
		const Rollback *entry = &rollbacks->entries[i];

		found = entry->fingerprint == fingerprint && entry->expires > now &&
				entry->database == MyDatabaseId &&
				entry->role == GetSessionUserId() && entry->limit >= limit;
		if (found)
		{
			*message = pstrdup(entry->message);
			*hint = pstrdup(entry->hint);
		}
	}
	LWLockRelease(&rollbacks->lock);
	return found;
}
