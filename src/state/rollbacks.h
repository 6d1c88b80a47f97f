/*
 * rollbacks.h
 *	  The migrations that were rolled back at the limit in the last minute.
 */
#ifndef DBCOORD_ROLLBACKS_H
#define DBCOORD_ROLLBACKS_H

#include "base/duration.h"
#include "server/shmem.h"

extern const SharedPart rollbacks_part;

extern void rollbacks_remember(uint64 fingerprint, Duration limit,
							   const char *message, const char *hint);
extern bool rollbacks_find(uint64 fingerprint, Duration limit,
						   const char **message, const char **hint);

#endif /* DBCOORD_ROLLBACKS_H */
