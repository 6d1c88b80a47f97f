/*
 * build.h
 *	  Creating an index now, and building it later.
 */
#ifndef DBCOORD_BUILD_H
#define DBCOORD_BUILD_H

#include "nodes/nodes.h"
#include "utils/relcache.h"

#include "base/duration.h"

/* How long to wait for older snapshots, before barring them from an index. */
#define SNAPSHOT_PATIENCE (1000 * MSEC)

/* The states that a concurrent build or drop takes an index through. */
typedef enum IndexState
{
	INDEX_GONE,
	INDEX_DEAD,			 /* nobody opens it */
	INDEX_UNREADY,		 /* writers only keep their HOT updates off it */
	INDEX_READY,		 /* writers keep it current */
	INDEX_VALID_FOR_NEW, /* older snapshots may not use it */
	INDEX_VALID
} IndexState;

extern IndexState index_state(Oid index);
extern TransactionId index_state_xid(Oid index);
extern void index_set_state(Oid index, IndexState state);
extern char *index_definition(Oid index);

extern Relation relation_being_created(Oid relid);
extern void index_leave_unbuilt(Relation index);
extern Oid index_create_unbuilt(Oid relid, const char *definition,
								const char *name, Oid tablespace, bool ready);
extern void index_set_predicate(Oid index, Node *predicate);

extern void index_announce(Oid table);
extern void index_empty(Oid index);
extern void index_fill(Oid id);
extern TransactionId index_catch_up(Oid index);
extern bool outwait_snapshots(TransactionId limit, Duration patience);
extern void index_validate_parents(Oid index);
extern void index_substitute(Oid built, Oid unbuilt, IndexState state);
extern void index_remove(Oid id);

#endif /* DBCOORD_BUILD_H */
