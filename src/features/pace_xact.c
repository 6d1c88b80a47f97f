/*
 * pace_xact.c
 *	  Whether this transaction can afford to step back and try again.
 *
 * It cannot if it already blocks a table that others use, or if another
 * subtransaction would crowd the backend's cache of subtransaction ids.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/transam.h"
#include "catalog/namespace.h"
#include "miscadmin.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "features/pace_stmt.h"
#include "features/pace_xact.h"
#include "server/lockmgr.h"

/*
 * Every statement that writes in a subtransaction leaves an id in the cache,
 * and an overflow slows every snapshot on the server.  Past the first mark we
 * spend ids only on statements that others can block; past the second the rest
 * are the user's.
 */
#define SUBXIDS_FOR_ANY (PGPROC_MAX_CACHED_SUBXIDS / 4)
#define SUBXIDS_AT_MOST (PGPROC_MAX_CACHED_SUBXIDS * 3 / 4)

/* For a relation that this transaction has dropped. */
static bool
had_committed_row(Oid relid)
{
	Relation pg_class = table_open(RelationRelationId, AccessShareLock);
	bool committed = false;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_class_oid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(relid));
	scan = systable_beginscan(pg_class, ClassOidIndexId, true, SnapshotAny, 1,
							  &key);
	while (!committed && (tuple = systable_getnext(scan)) != NULL)
		committed =
			((Form_pg_class) GETSTRUCT(tuple))->relpersistence !=
				RELPERSISTENCE_TEMP &&
			TransactionIdDidCommit(HeapTupleHeaderGetXmin(tuple->t_data));
	systable_endscan(scan);
	table_close(pg_class, AccessShareLock);
	return committed;
}

/* Can other connections be using a relation that we have locked? */
static bool
is_visible_to_others(Oid relid)
{
	Relation relation = RelationIdGetRelation(relid);
	bool visible;

	if (relation == NULL)
		return had_committed_row(relid);
	visible = relation->rd_createSubid == InvalidSubTransactionId &&
			  !RelationUsesLocalBuffers(relation);
	RelationClose(relation);
	return visible;
}

bool
pace_transaction_blocks_others(void)
{
	List *relations = lockmgr_my_write_blocking_relations();
	bool blocks = false;

	for (int i = 0; !blocks && i < list_length(relations); i++)
		blocks = is_visible_to_others(list_nth_oid(relations, i));
	list_free(relations);
	return blocks;
}

/* Is there such a relation, from before this transaction? */
static bool
is_old(const RangeVar *name)
{
	Oid relid = pace_find_relation(name);
	LOCKTAG tag;

	if (!OidIsValid(relid))
		return false;

	/* Its creator holds this lock, which also makes it safe to look closer. */
	SET_LOCKTAG_RELATION(tag, MyDatabaseId, relid);
	return !lock_held_by_me(&tag, AccessExclusiveLock) ||
		   is_visible_to_others(relid);
}

static bool
drops_old_table(const DropStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->objects)
	{
		List *name = lfirst(cell);

		switch (statement->removeType)
		{
			case OBJECT_POLICY:
			case OBJECT_RULE:
			case OBJECT_TRIGGER:
				name = list_truncate(list_copy(name), list_length(name) - 1);
				break;
			case OBJECT_FOREIGN_TABLE:
			case OBJECT_INDEX:
			case OBJECT_MATVIEW:
			case OBJECT_SEQUENCE:
			case OBJECT_TABLE:
			case OBJECT_VIEW:
				break;
			default:
				return statement->behavior == DROP_CASCADE;
		}
		if (is_old(makeRangeVarFromNameList(name)))
			return true;
	}
	return false;
}

#define NAMES_OLD(type, field)                                                 \
	names_old_table((const Node *) ((const type *) node)->field)

/* Does this part of a statement lock a table from before the transaction? */
static bool
names_old_table(const Node *node)
{
	ListCell *cell;

	if (node == NULL)
		return false;

	switch (nodeTag(node))
	{
		case T_List:
			foreach(cell, (const List *) node)
			{
				if (names_old_table(lfirst(cell)))
					return true;
			}
			return false;
		case T_RangeVar:
			return is_old((const RangeVar *) node);
		case T_AlterTableCmd:
			return NAMES_OLD(AlterTableCmd, def);
		case T_ColumnDef:
			return NAMES_OLD(ColumnDef, constraints);
		case T_Constraint:
			return NAMES_OLD(Constraint, pktable);
		case T_PartitionCmd:
			return NAMES_OLD(PartitionCmd, name);
		case T_TableLikeClause:
			return NAMES_OLD(TableLikeClause, relation);
		default:
			return false;
	}
}

/*
 * A guess from the names in the statement.  If it wrongly says no, the
 * statement stalls nobody for longer; it only loses its retries.
 */
static bool
can_be_blocked(const Node *node)
{
	switch (nodeTag(node))
	{
		case T_AlterObjectSchemaStmt:
			return NAMES_OLD(AlterObjectSchemaStmt, relation);
		case T_AlterPolicyStmt:
			return NAMES_OLD(AlterPolicyStmt, table);
		case T_AlterSeqStmt:
			return NAMES_OLD(AlterSeqStmt, sequence);
		case T_AlterTableStmt:
			return NAMES_OLD(AlterTableStmt, relation) ||
				   NAMES_OLD(AlterTableStmt, cmds);
		case T_CreateForeignTableStmt: /* begins with a CreateStmt */
		case T_CreateStmt:
			return NAMES_OLD(CreateStmt, inhRelations) ||
				   NAMES_OLD(CreateStmt, tableElts);
		case T_CreatePolicyStmt:
			return NAMES_OLD(CreatePolicyStmt, table);
		case T_CreateSchemaStmt:
			return ((const CreateSchemaStmt *) node)->schemaElts != NIL;
		case T_CreateTrigStmt:
			return NAMES_OLD(CreateTrigStmt, relation);
		case T_DropStmt:
			return drops_old_table((const DropStmt *) node);
		case T_IndexStmt:
			return NAMES_OLD(IndexStmt, relation);
		case T_RefreshMatViewStmt:
			return NAMES_OLD(RefreshMatViewStmt, relation);
		case T_RenameStmt:
			return NAMES_OLD(RenameStmt, relation);
		case T_RuleStmt:
			return NAMES_OLD(RuleStmt, relation);
		case T_TruncateStmt:
			return NAMES_OLD(TruncateStmt, relations);
		case T_ViewStmt:
			return NAMES_OLD(ViewStmt, view);
		default:
			return true;
	}
}

bool
pace_may_use_subtransaction(const Node *statement)
{
	int used = MyProc->subxidStatus.count;

	/* If the user's own savepoints have overflowed it, the harm is done. */
	if (used < SUBXIDS_FOR_ANY || MyProc->subxidStatus.overflowed)
		return true;
	return used < SUBXIDS_AT_MOST && can_be_blocked(statement);
}
