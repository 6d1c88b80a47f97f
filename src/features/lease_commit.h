/*
 * lease_commit.h
 *	  What a change to a lease needs when its transaction commits.
 */
#ifndef DBCOORD_LEASE_COMMIT_H
#define DBCOORD_LEASE_COMMIT_H

#include "base/duration.h"
#include "base/name.h"
#include "server/shmem.h"

extern const SharedPart lease_bells_part;

extern void lease_commit_durably(void);
extern void lease_ring_at_commit(Utf8 name);
extern uint32 lease_rings(Utf8 name);
extern void lease_listen(Utf8 name, uint32 rings, TimestampTz until);

extern void lease_before_commit(void);
extern void lease_after_transaction(void);

#endif /* DBCOORD_LEASE_COMMIT_H */
