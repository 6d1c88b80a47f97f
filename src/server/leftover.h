/*
 * leftover.h
 *	  Finding and dropping the invalid indexes that failed builds leave.
 */
#ifndef DBCOORD_LEFTOVER_H
#define DBCOORD_LEFTOVER_H

#include "nodes/pg_list.h"

extern List *invalid_indexes(void);
extern Oid dead_index_named(Oid table, const char *name);
extern bool index_is_abandoned(Oid index);
extern Oid table_for_toast(Oid relid);

extern void outwait_builders(Oid table);
extern void drop_abandoned_index(Oid index);
extern void forget_own_snapshot(void);

#endif /* DBCOORD_LEFTOVER_H */
