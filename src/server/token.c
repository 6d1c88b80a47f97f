/*
 * token.c
 *	  Drawing a fencing token.
 *
 * nextval() would change the caller's lastval(), from which some drivers read
 * the id of the row that they last inserted.  To read the sequence and then call
 * setval() could undo another's setval(), and tokens would fall.  So we change
 * its one row as setval() does, and read it under the same buffer lock.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/relation.h"
#include "access/xloginsert.h"
#include "commands/sequence.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "utils/rel.h"

#include "base/compat.h"
#include "server/token.h"

/* The caller has locked the sequence, and needs no right to it. */
int64
token_draw(Oid relid)
{
	Relation sequence = relation_open(relid, NoLock);
	xl_seq_rec record = {relation_file(sequence)};
	Buffer buffer;
	Page page;
	ItemId item;
	HeapTupleHeader row;
	Form_pg_sequence_data state;
	int64 token;

	if (sequence->rd_rel->relkind != RELKIND_SEQUENCE)
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("\"%s\" is not a sequence",
					   RelationGetRelationName(sequence)));

	buffer = ReadBuffer(sequence, 0);
	LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);
	page = BufferGetPage(buffer);
	item = PageGetItemId(page, FirstOffsetNumber);
	row = (HeapTupleHeader) PageGetItem(page, item);
	state = (Form_pg_sequence_data) ((char *) row + row->t_hoff);
	if (state->last_value == PG_INT64_MAX)
		ereport(ERROR, errcode(ERRCODE_SEQUENCE_GENERATOR_LIMIT_EXCEEDED),
				errmsg("sequence \"%s\" has no tokens left",
					   RelationGetRelationName(sequence)));
	token = state->last_value + state->is_called;

	START_CRIT_SECTION();
	state->last_value = token;
	state->is_called = true;
	state->log_cnt = 0;
	MarkBufferDirty(buffer);
	if (RelationNeedsWAL(sequence))
	{
		XLogRecPtr lsn;

		XLogBeginInsert();
		XLogRegisterBuffer(0, buffer, REGBUF_WILL_INIT);
		XLogRegisterData((char *) &record, sizeof(record));
		XLogRegisterData((char *) row, ItemIdGetLength(item));
		lsn = XLogInsert(RM_SEQ_ID, XLOG_SEQ_LOG);
		PageSetLSN(page, lsn);
	}
	END_CRIT_SECTION();

	UnlockReleaseBuffer(buffer);
	relation_close(sequence, NoLock);
	return token;
}
