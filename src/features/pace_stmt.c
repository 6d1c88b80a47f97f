/*
 * pace_stmt.c
 *	  Which statements are paced, and whether they can be tried again.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/transam.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "commands/defrem.h"
#include "miscadmin.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "features/pace_stmt.h"
#include "server/lockmgr.h"

/*
 * Every paced statement that writes leaves a subtransaction id in the backend's
 * cache, and an overflow slows every snapshot on the server.  Past the first
 * mark we spend ids only on statements that can be blocked; past the second the
 * rest are the user's.
 */
#define SUBXIDS_FOR_ANY (PGPROC_MAX_CACHED_SUBXIDS / 2)
#define SUBXIDS_AT_MOST (PGPROC_MAX_CACHED_SUBXIDS * 3 / 4)

/* These commit as they go.  They do stall traffic, so they are not exempt. */
static bool
detaches_concurrently(const AlterTableStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->cmds)
	{
		const AlterTableCmd *command = lfirst(cell);

		if (command->subtype == AT_DetachPartitionFinalize ||
			(command->subtype == AT_DetachPartition &&
			 castNode(PartitionCmd, command->def)->concurrent))
			return true;
	}
	return false;
}

static Treatment
reindex_treatment(const ReindexStmt *statement)
{
	bool concurrent = false;
	ListCell *cell;
	char kind;

	foreach(cell, statement->params)
	{
		if (strcmp(lfirst_node(DefElem, cell)->defname, "concurrently") == 0)
			concurrent = defGetBoolean(lfirst(cell));
	}
	if (concurrent)
		return TREAT_CONCURRENT;

	/* With more than one table, it takes a transaction for each. */
	if (statement->relation == NULL)
		return TREAT_PLAIN;
	kind = get_rel_relkind(RangeVarGetRelid(statement->relation, NoLock, true));
	return kind == RELKIND_PARTITIONED_TABLE ||
				   kind == RELKIND_PARTITIONED_INDEX
			   ? TREAT_PLAIN
			   : TREAT_PACED;
}

/*
 * An allowlist: a statement qualifies only if a subtransaction changes nothing
 * about it, and a rollback undoes all of it.
 */
Treatment
pace_treatment(const UtilityCall *call)
{
	const Node *node = call->statement->utilityStmt;

	switch (nodeTag(node))
	{
		case T_AlterDomainStmt:
		case T_AlterObjectSchemaStmt:
		case T_AlterPolicyStmt:
		case T_AlterSeqStmt:
		case T_CreateForeignTableStmt:
		case T_CreatePolicyStmt:
		case T_CreateSchemaStmt:
		case T_CreateStmt:
		case T_CreateTrigStmt:
		case T_DropOwnedStmt:
		case T_ReassignOwnedStmt:
		case T_RefreshMatViewStmt:
		case T_RenameStmt:
		case T_RuleStmt:
		case T_TruncateStmt:
		case T_ViewStmt:
			return TREAT_PACED;
		case T_AlterTableStmt:
			return detaches_concurrently((const AlterTableStmt *) node)
					   ? TREAT_PLAIN
					   : TREAT_PACED;
		case T_DropStmt:
			return ((const DropStmt *) node)->concurrent ? TREAT_CONCURRENT
														 : TREAT_PACED;
		case T_IndexStmt:
			return ((const IndexStmt *) node)->concurrent ? TREAT_CONCURRENT
														  : TREAT_PACED;
		case T_ReindexStmt:
			return reindex_treatment((const ReindexStmt *) node);
		case T_LockStmt:
			/* Outside a block it must fail, which in a subtransaction it won't.
			 */
			return ((const LockStmt *) node)->nowait ||
						   (call->context == PROCESS_UTILITY_TOPLEVEL &&
							!IsTransactionBlock())
					   ? TREAT_PLAIN
					   : TREAT_PACED;
		default:
			return TREAT_PLAIN;
	}
}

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
	ListCell *cell;

	foreach(cell, lockmgr_my_write_blocking_relations())
	{
		if (is_visible_to_others(lfirst_oid(cell)))
			return true;
	}
	return false;
}

/* Does it not exist yet, or only in this transaction? */
static bool
is_new(const RangeVar *name)
{
	Oid relid = RangeVarGetRelid(name, NoLock, true);
	LOCKTAG tag;

	SET_LOCKTAG_RELATION(tag, MyDatabaseId, relid);
	return !OidIsValid(relid) || (lock_held_by_me(&tag, AccessExclusiveLock) &&
								  !is_visible_to_others(relid));
}

#define ONLY_NEW(type, field)                                                  \
	names_only_new_tables((const Node *) ((const type *) node)->field)

/* Is it certain that all tables that this part of a statement locks are new? */
static bool
names_only_new_tables(const Node *node)
{
	ListCell *cell;

	if (node == NULL)
		return true;

	switch (nodeTag(node))
	{
		case T_List:
			foreach(cell, (const List *) node)
			{
				if (!names_only_new_tables(lfirst(cell)))
					return false;
			}
			return true;
		case T_RangeVar:
			return is_new((const RangeVar *) node);
		case T_CreateStmt:
			return ONLY_NEW(CreateStmt, inhRelations) &&
				   ONLY_NEW(CreateStmt, tableElts);
		case T_ColumnDef:
			return ONLY_NEW(ColumnDef, constraints);
		case T_Constraint:
			return ONLY_NEW(Constraint, pktable);
		case T_AlterTableStmt:
			return ONLY_NEW(AlterTableStmt, relation) &&
				   ONLY_NEW(AlterTableStmt, cmds);
		case T_AlterTableCmd:
			return ONLY_NEW(AlterTableCmd, def);
		case T_PartitionCmd:
			return ONLY_NEW(PartitionCmd, name);
		case T_IndexStmt:
			return ONLY_NEW(IndexStmt, relation);
		case T_CreateTrigStmt:
			return ONLY_NEW(CreateTrigStmt, relation);
		case T_CreatePolicyStmt:
			return ONLY_NEW(CreatePolicyStmt, table);
		case T_ViewStmt:
			return ONLY_NEW(ViewStmt, view);
		case T_AlterSeqStmt:
			return ONLY_NEW(AlterSeqStmt, sequence);
		case T_A_Const:
		case T_FuncCall:
		case T_TypeCast:
			return true; /* a default */
		default:
			return false;
	}
}

bool
pace_may_use_subtransaction(const Node *statement)
{
	int used = MyProc->subxidStatus.count;

	return used < SUBXIDS_FOR_ANY ||
		   (used < SUBXIDS_AT_MOST && !names_only_new_tables(statement));
}
