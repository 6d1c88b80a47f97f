/*
 * pace_stmt.c
 *	  Which statements are paced.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "commands/defrem.h"
#include "utils/lsyscache.h"

#include "features/pace_stmt.h"

/* Takes no lock, and leaves any complaint about the name to the statement. */
Oid
pace_find_relation(const RangeVar *name)
{
	if (name->schemaname == NULL)
		return RelnameGetRelid(name->relname);
	return get_relname_relid(name->relname,
							 LookupNamespaceNoError(name->schemaname));
}

/* It commits as it goes.  It does stall traffic, so it is not exempt. */
static bool
detaches_concurrently(const AlterTableStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->cmds)
	{
		const AlterTableCmd *command = lfirst(cell);

		if (command->subtype == AT_DetachPartition &&
			castNode(PartitionCmd, command->def)->concurrent)
			return true;
	}
	return false;
}

/* With more than one table, CLUSTER and REINDEX take a transaction for each. */
static Treatment
paced_if_one_table(const RangeVar *name)
{
	char kind;

	if (name == NULL)
		return TREAT_PLAIN;
	kind = get_rel_relkind(pace_find_relation(name));
	if (kind == RELKIND_PARTITIONED_TABLE || kind == RELKIND_PARTITIONED_INDEX)
		return TREAT_PLAIN;
	return TREAT_PACED;
}

static Treatment
reindex_treatment(const ReindexStmt *statement)
{
	bool concurrent = false;
	ListCell *cell;

	foreach(cell, statement->params)
	{
		if (strcmp(lfirst_node(DefElem, cell)->defname, "concurrently") == 0)
			concurrent = defGetBoolean(lfirst(cell));
	}
	return concurrent ? TREAT_CONCURRENT
					  : paced_if_one_table(statement->relation);
}

/* Outside a block it must fail, and in a subtransaction it would not. */
static Treatment
lock_treatment(const LockStmt *statement, ProcessUtilityContext context)
{
	if (statement->nowait ||
		(context == PROCESS_UTILITY_TOPLEVEL && !IsTransactionBlock()))
		return TREAT_PLAIN;
	return TREAT_PACED;
}

/*
 * An allowlist: a statement is paced if it can ask for a lock that conflicts
 * with reading or writing a table, a subtransaction changes nothing about it,
 * and a rollback undoes all of it.
 */
Treatment
pace_treatment(const UtilityCall *call)
{
	Node *node = call->statement->utilityStmt;

	switch (nodeTag(node))
	{
		case T_AlterDomainStmt:
		case T_AlterObjectDependsStmt:
		case T_AlterObjectSchemaStmt:
		case T_AlterPolicyStmt:
		case T_AlterSeqStmt:
		case T_AlterTableMoveAllStmt:
		case T_CreateForeignTableStmt:
		case T_CreatePolicyStmt:
		case T_CreateSchemaStmt:
		case T_CreateStmt:
		case T_CreateTrigStmt:
		case T_DropOwnedStmt:
		case T_ReassignOwnedStmt:
		case T_RefreshMatViewStmt:
		case T_RuleStmt:
		case T_TruncateStmt:
		case T_ViewStmt:
			return TREAT_PACED;
		case T_AlterTableStmt:
			return detaches_concurrently((const AlterTableStmt *) node)
					   ? TREAT_PLAIN
					   : TREAT_PACED;
		case T_RenameStmt:
			/* The alarm would cut short the sleeps for a database's users. */
			return ((const RenameStmt *) node)->renameType == OBJECT_DATABASE
					   ? TREAT_BOUNDED
					   : TREAT_PACED;
		case T_ClusterStmt:
			return paced_if_one_table(((const ClusterStmt *) node)->relation);
		case T_DropStmt:
			return ((const DropStmt *) node)->concurrent ? TREAT_CONCURRENT
														 : TREAT_PACED;
		case T_IndexStmt:
			return ((const IndexStmt *) node)->concurrent ? TREAT_CONCURRENT
														  : TREAT_PACED;
		case T_ReindexStmt:
			return reindex_treatment((const ReindexStmt *) node);
		case T_LockStmt:
			return lock_treatment((const LockStmt *) node, call->context);
		case T_ConstraintsSetStmt:
		case T_CopyStmt:
		case T_VacuumStmt: /* ANALYZE can run in a transaction block */
			return TREAT_BOUNDED;
		default:
			return GetCommandLogLevel(node) == LOGSTMT_DDL ? TREAT_BOUNDED
														   : TREAT_PLAIN;
	}
}
