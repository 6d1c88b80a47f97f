/*
 * token.c
 *	  Drawing a fencing token.
 *
 * nextval() would change the caller's lastval(), from which some drivers read
 * the id of the row that they last inserted.  setval() leaves it alone.  So we
 * read the sequence and set it, under a lock that is held for just that long.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/relation.h"
#include "commands/sequence.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/fmgrprotos.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "lease/token.h"

static int64
next_value(Relation sequence)
{
	SysScanDesc scan =
		systable_beginscan(sequence, InvalidOid, false, SnapshotSelf, 0, NULL);
	Datum values[SEQ_COL_LASTCOL];
	bool nulls[SEQ_COL_LASTCOL];

	heap_deform_tuple(systable_getnext(scan), RelationGetDescr(sequence),
					  values, nulls);
	systable_endscan(scan);
	return DatumGetInt64(values[SEQ_COL_LASTVAL - 1]) +
		   DatumGetBool(values[SEQ_COL_CALLED - 1]);
}

/* The caller has locked the sequence, and needs no right to it. */
int64
token_draw(Oid relid)
{
	Relation sequence = relation_open(relid, NoLock);
	int64 token;
	Oid caller;
	int security;

	LockDatabaseObject(RelationRelationId, relid, 0, ExclusiveLock);
	token = next_value(sequence);
	GetUserIdAndSecContext(&caller, &security);
	SetUserIdAndSecContext(sequence->rd_rel->relowner,
						   security | SECURITY_LOCAL_USERID_CHANGE);
	DirectFunctionCall2(setval_oid, ObjectIdGetDatum(relid),
						Int64GetDatum(token));
	SetUserIdAndSecContext(caller, security);
	UnlockDatabaseObject(RelationRelationId, relid, 0, ExclusiveLock);
	relation_close(sequence, NoLock);
	return token;
}
