/*
 * pace_index.h
 *	  Concurrent index builds under pacing.
 */
#ifndef DBCOORD_PACE_INDEX_H
#define DBCOORD_PACE_INDEX_H

#include "features/pace_stmt.h"

extern void pace_concurrent(const UtilityCall *call);

#endif /* DBCOORD_PACE_INDEX_H */
