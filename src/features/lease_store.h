/*
 * lease_store.h
 *	  The rows of coord_lease_store.
 */
#ifndef DBCOORD_LEASE_STORE_H
#define DBCOORD_LEASE_STORE_H

#include "nodes/pg_list.h"
#include "utils/rel.h"

#include "base/duration.h"

/* A copy of the latest version of a row. */
typedef struct Lease
{
	ItemPointerData tid; /* invalid until the row is stored */
	int64 token;
	text *scope;
	text *id;
	text *owner;
	text *rolname;
	TimestampTz acquired_at;
	TimestampTz expires_at;
} Lease;

extern Relation lease_store_open(Oid schema, LOCKMODE mode,
								 TimestampTz deadline);
extern Lease *lease_live_by_token(Relation store, int64 token);
extern Lease *lease_live_by_name(Relation store, text *scope, text *id);
extern List *lease_all_live(Relation store);
extern bool lease_lock_row(Relation store, Lease *lease);
extern void lease_write(Relation store, Lease *lease);
extern void lease_delete(Relation store, Lease *lease);
extern void lease_sweep(Relation store);
extern bool lease_draw_token(Oid schema, TimestampTz deadline, int64 *token);

#endif /* DBCOORD_LEASE_STORE_H */
