/*
 * shmem.c
 *	  The shared memory segment, which needs no preloading.
 *
 * The first backend that needs it creates a pinned dynamic segment, and leaves
 * the handle in a tiny named anchor: in the server's registry of segments or,
 * before 17, in the slack of the main segment.  Both last until the server stops
 * or restarts after a crash.  The registry cannot hold the segment itself, as
 * it would not tell us when we are detached.
 *
 * Locking does not depend on the segment: every part does nothing while it is
 * not attached.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/dsm.h"
#include "storage/shmem.h"
#include "utils/memutils.h"
#include "utils/resowner.h"

#include "base/compat.h"
#include "server/shmem.h"
#include "server/transaction.h"

/*
 * Raise this in every release that changes a shared structure.  It is part of
 * the anchor's name, as is the segment's size, so a library that is installed
 * under a running server makes a segment of its own and never reads the old one.
 */
#ifndef SHMEM_LAYOUT
#define SHMEM_LAYOUT 3
#endif

typedef struct Anchor
{
	dsm_handle handle;
	int tranche;
} Anchor;

static const SharedPart *const *parts;
static int nparts;
static void (*attach_callback)(void);
static void (*exit_callback)(void);

static int tranche;
static bool attached;
static bool tried;

/* at_exit runs after the backend's locks are gone, while still attached. */
void
shmem_define(const SharedPart *const *all_parts, int count,
			 void (*at_first_use)(void), void (*at_exit)(void))
{
	attach_callback = at_first_use;
	parts = all_parts;
	nparts = count;
	exit_callback = at_exit;
}

static Size
part_offset(int index)
{
	Size offset = 0;

	for (int i = 0; i < index; i++)
		offset = add_size(offset, CACHELINEALIGN(parts[i]->size()));
	return offset;
}

Size
shmem_size(void)
{
	return part_offset(nparts);
}

void
shmem_initialize_lock(LWLock *lock)
{
	LWLockInitialize(lock, tranche);
}

static dsm_segment *
create_segment(void)
{
	dsm_segment *segment = dsm_create(shmem_size(), 0);
	char *base = dsm_segment_address(segment);

	memset(base, 0, shmem_size());
	for (int i = 0; i < nparts; i++)
		parts[i]->initialize(base + part_offset(i));
	dsm_pin_segment(segment);
	return segment;
}

static void
detach(dsm_segment *segment, Datum arg)
{
	exit_callback();
	for (int i = 0; i < nparts; i++)
		parts[i]->attach(NULL);
	attached = false;
}

/* Attach, or raise an error that says why not. */
void
shmem_attach(void)
{
	Anchor *anchor;
	dsm_segment *segment;
	bool found;

	if (attached)
		return;

	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	anchor = named_segment(psprintf("dbcoord layout %d of %zu bytes",
									SHMEM_LAYOUT, shmem_size()),
						   sizeof(Anchor), &found);
	if (!found)
	{
		anchor->handle = DSM_HANDLE_INVALID;
		anchor->tranche = new_tranche("dbcoord");
	}
	tranche = anchor->tranche;
	register_tranche(tranche, "dbcoord");

	if (anchor->handle == DSM_HANDLE_INVALID)
	{
		segment = create_segment();
		anchor->handle = dsm_segment_handle(segment);
	}
	else if ((segment = dsm_attach(anchor->handle)) == NULL)
		elog(ERROR, "dbcoord's pinned shared memory segment is gone");

	on_dsm_detach(segment, detach, 0);
	dsm_pin_mapping(segment);
	for (int i = 0; i < nparts; i++)
		parts[i]->attach((char *) dsm_segment_address(segment) +
						 part_offset(i));
	attached = true;
	LWLockRelease(AddinShmemInitLock);
	attach_callback();
}

static bool
attach_as_work(void *arg)
{
	shmem_attach();
	return false;
}

static pg_noinline void
attach_or_log(void)
{
	ErrorData *error = subtransaction_try(attach_as_work, NULL);

	if (error != NULL && error->sqlerrcode == ERRCODE_QUERY_CANCELED)
		ReThrowError(error);

	tried = true;
	if (error != NULL)
		ereport(
			LOG, errcode(error->sqlerrcode),
			errmsg("dbcoord could not get shared memory: %s", error->message),
			errdetail(
				"This connection's locks work, but it keeps no statistics and observes no limit on waiters."));
}

/* For callers that can do without.  Each backend tries once. */
void
shmem_attach_if_possible(void)
{
	if (unlikely(!tried))
		attach_or_log();
}
