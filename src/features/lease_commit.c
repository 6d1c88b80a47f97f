/*
 * lease_commit.c
 *	  What a change to a lease needs when its transaction commits.
 *
 * A token that was handed out must survive a crash or a failover, or it could
 * be handed out again.  And those who wait for a lease must hear of its release
 * once they can see it.  They listen to one of a few bells, chosen by its name.
 */
#include "postgres.h"

#include "access/xact.h"
#include "common/hashfn.h"
#include "pgstat.h"
#include "storage/condition_variable.h"
#include "utils/guc.h"

#include "features/lease_commit.h"
#include "server/wait.h"

#define BELLS 64

/* A release by DELETE, or by a prepared transaction, rings no bell. */
#define LONGEST_SLEEP (1000 * MSEC)
#define SLEEP_WITHOUT_BELLS (100 * MSEC)

typedef struct Bell
{
	pg_atomic_uint32 rings;
	ConditionVariable listeners;
} Bell;

static Bell *bells;
static uint64 to_ring; /* a bit for each bell */
static bool must_be_durable;

static Size
bells_size(void)
{
	return BELLS * sizeof(Bell);
}

static void
bells_initialize(void *address)
{
	for (Bell *bell = address; bell < (Bell *) address + BELLS; bell++)
	{
		pg_atomic_init_u32(&bell->rings, 0);
		ConditionVariableInit(&bell->listeners);
	}
}

static void
bells_attach(void *address)
{
	bells = address;
}

const SharedPart lease_bells_part = {bells_size, bells_initialize,
									 bells_attach};

/* The name is "scope:id". */
static uint32
bell_of(Utf8 name)
{
	return hash_bytes((const unsigned char *) name.data, name.len) % BELLS;
}

void
lease_commit_durably(void)
{
	must_be_durable = true;
}

void
lease_ring_at_commit(Utf8 name)
{
	to_ring |= UINT64CONST(1) << bell_of(name);
}

/* Read this before looking at a lease, so that no later release is missed. */
uint32
lease_rings(Utf8 name)
{
	if (bells == NULL)
		return 0;
	return pg_atomic_fetch_add_u32(&bells[bell_of(name)].rings, 0);
}

/* Sleep until the lease is worth another look. */
void
lease_listen(Utf8 name, uint32 rings, TimestampTz until)
{
	TimestampTz now = GetCurrentTimestamp();
	Duration sleep = until > now ? Min(until - now, LONGEST_SLEEP) : 0;
	Bell *bell;

	if (bells == NULL)
	{
		wait_briefly(Min(sleep, SLEEP_WITHOUT_BELLS));
		return;
	}

	bell = &bells[bell_of(name)];
	ConditionVariablePrepareToSleep(&bell->listeners);
	if (lease_rings(name) == rings)
		(void) ConditionVariableTimedSleep(&bell->listeners,
										   (long) ceil(duration_to_ms(sleep)),
										   PG_WAIT_EXTENSION);
	ConditionVariableCancelSleep();
}

/* Only now, so that no later SET in the transaction can take it back. */
void
lease_before_commit(void)
{
	if (unlikely(must_be_durable) && synchronous_commit < SYNCHRONOUS_COMMIT_ON)
		(void) set_config_option("synchronous_commit", "on", PGC_USERSET,
								 PGC_S_SESSION, GUC_ACTION_LOCAL, true, ERROR,
								 false);
}

/* To ring after a rollback costs the listeners only a look. */
void
lease_after_transaction(void)
{
	must_be_durable = false;
	for (int i = 0; unlikely(to_ring != 0); i++, to_ring >>= 1)
	{
		if ((to_ring & 1) != 0 && bells != NULL)
		{
			pg_atomic_fetch_add_u32(&bells[i].rings, 1);
			ConditionVariableBroadcast(&bells[i].listeners);
		}
	}
}
