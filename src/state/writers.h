/*
 * writers.h
 *	  Which transactions last wrote while they held a lock.
 */
#ifndef DBCOORD_WRITERS_H
#define DBCOORD_WRITERS_H

#include "access/transam.h"
#include "utils/snapshot.h"

#include "base/key.h"
#include "server/shmem.h"

extern const SharedPart writers_part;

extern void writers_note(const LOCKTAG *tag, LOCKMODE mode,
						 FullTransactionId writer);
extern bool writers_hidden(const LOCKTAG *tag, LOCKMODE mode, Snapshot snapshot,
						   bool unrecorded);

#endif /* DBCOORD_WRITERS_H */
