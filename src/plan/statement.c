/*
 * statement.c
 *	  What pacing makes of a statement, and which tables it names.
 */
#include "postgres.h"

#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "commands/defrem.h"

#include "base/compat.h"
#include "plan/statement.h"
#include "server/relation.h"

/* The same call with a statement that may be scribbled on. */
UtilityCall
statement_copy(const UtilityCall *call)
{
	UtilityCall copy = *call;

	copy.statement = copyObject(call->statement);
	copy.read_only_tree = false;
	return copy;
}

/* A TransactionWork for a UtilityCall, which can then be run again. */
bool
utility_run_copy(void *call)
{
	UtilityCall copy = statement_copy(call);

	utility_run(&copy);
	return true;
}

/* The command of a DETACH PARTITION CONCURRENTLY, which is always alone. */
PartitionCmd *
statement_concurrent_detach(const Node *node)
{
	const AlterTableCmd *command;

	if (!IsA(node, AlterTableStmt) ||
		((const AlterTableStmt *) node)->cmds == NIL)
		return NULL;
	command = linitial(((const AlterTableStmt *) node)->cmds);
	if (command->subtype == AT_DetachPartition &&
		castNode(PartitionCmd, command->def)->concurrent)
		return (PartitionCmd *) command->def;
	return NULL;
}

#define FIELD(type, field) ((Node *) ((const type *) node)->field)

/* The RangeVars in a part of a statement. */
static List *
names_in(Node *node)
{
	List *names = NIL;
	ListCell *cell;

	if (node == NULL)
		return NIL;

	switch (nodeTag(node))
	{
		case T_List:
			foreach(cell, (List *) node)
				names = list_concat(names, names_in(lfirst(cell)));
			return names;
		case T_RangeVar:
			return list_make1(node);
		case T_AlterTableCmd:
			return names_in(FIELD(AlterTableCmd, def));
		case T_ColumnDef:
			return names_in(FIELD(ColumnDef, constraints));
		case T_Constraint:
			return names_in(FIELD(Constraint, pktable));
		case T_PartitionCmd:
			return names_in(FIELD(PartitionCmd, name));
		case T_TableLikeClause:
			return names_in(FIELD(TableLikeClause, relation));
		case T_VacuumRelation:
			return names_in(FIELD(VacuumRelation, relation));
		default:
			return NIL;
	}
}

static Statement
treat(Treatment treatment, Node *part, Node *other_part)
{
	return (Statement){treatment,
					   list_concat(names_in(part), names_in(other_part))};
}

static Statement
paced(Node *part)
{
	return treat(TREAT_PACED, part, NULL);
}

static Statement
classify_drop(const DropStmt *drop)
{
	Statement statement = {drop->concurrent ? TREAT_CONCURRENT : TREAT_PACED};
	ListCell *cell;

	foreach(cell, drop->objects)
	{
		List *name = lfirst(cell);

		switch (drop->removeType)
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
				statement.locks_more = drop->behavior == DROP_CASCADE;
				return statement;
		}

		/* The statement has its own words for a name with too many dots. */
		if (list_length(name) >= 1 && list_length(name) <= 3)
			statement.tables =
				lappend(statement.tables, makeRangeVarFromNameList(name));
	}
	return statement;
}

/* After a restore, the index to comment on may not exist until its job is done. */
static Statement
classify_comment(const CommentStmt *comment)
{
	List *name = (List *) comment->object;

	if (comment->objtype != OBJECT_INDEX || list_length(name) > 3)
		return (Statement){TREAT_PLAIN};
	return treat(TREAT_PLAIN, (Node *) makeRangeVarFromNameList(name), NULL);
}

static bool
has_option(List *options, const char *name)
{
	bool value = false;
	ListCell *cell;

	foreach(cell, options)
	{
		if (strcmp(lfirst_node(DefElem, cell)->defname, name) == 0)
			value = defGetBoolean(lfirst(cell));
	}
	return value;
}

/* With more than one table, CLUSTER and REINDEX take a transaction for each. */
static Statement
classify_rebuild(RangeVar *name, List *options)
{
	char kind = name != NULL ? get_rel_relkind(relation_find(name)) : '\0';
	Treatment treatment = TREAT_PACED;

	if (has_option(options, "concurrently"))
		treatment = TREAT_CONCURRENT;
	else if (name == NULL || kind == RELKIND_PARTITIONED_TABLE ||
			 kind == RELKIND_PARTITIONED_INDEX)
		treatment = TREAT_PLAIN;
	return treat(treatment, (Node *) name, NULL);
}

/* Outside a block it must fail, and in a subtransaction it would not. */
static Statement
classify_lock(const LockStmt *lock, bool outside_block)
{
	return treat(lock->nowait || outside_block ? TREAT_PLAIN : TREAT_PACED,
				 (Node *) lock->relations, NULL);
}

/*
 * An allowlist: a statement is paced if it can ask for a lock that conflicts
 * with reading or writing a table, a subtransaction changes nothing about it,
 * and a rollback undoes all of it.
 */
Statement
statement_classify(Node *node, bool outside_block)
{
	switch (nodeTag(node))
	{
		case T_AlterDomainStmt:
		case T_AlterObjectDependsStmt:
		case T_AlterTableMoveAllStmt:
		case T_DropOwnedStmt:
		case T_ReassignOwnedStmt:
			return (Statement){TREAT_PACED, .locks_more = true};
		case T_CreateSchemaStmt:
			return (Statement){TREAT_PACED,
							   .locks_more =
								   FIELD(CreateSchemaStmt, schemaElts) != NULL};
		case T_AlterObjectSchemaStmt:
			return paced(FIELD(AlterObjectSchemaStmt, relation));
		case T_AlterPolicyStmt:
			return paced(FIELD(AlterPolicyStmt, table));
		case T_AlterSeqStmt:
			return paced(FIELD(AlterSeqStmt, sequence));
		case T_CreatePolicyStmt:
			return paced(FIELD(CreatePolicyStmt, table));
		case T_CreateTrigStmt:
			return paced(FIELD(CreateTrigStmt, relation));
		case T_RefreshMatViewStmt:
			return paced(FIELD(RefreshMatViewStmt, relation));
		case T_RuleStmt:
			return paced(FIELD(RuleStmt, relation));
		case T_TruncateStmt:
			return paced(FIELD(TruncateStmt, relations));
		case T_ViewStmt:
			return paced(FIELD(ViewStmt, view));
		case T_CreateForeignTableStmt: /* begins with a CreateStmt */
		case T_CreateStmt:
			return treat(TREAT_PACED, FIELD(CreateStmt, inhRelations),
						 FIELD(CreateStmt, tableElts));
		case T_AlterTableStmt:
			return treat(statement_concurrent_detach(node) ? TREAT_CONCURRENT
														   : TREAT_PACED,
						 FIELD(AlterTableStmt, relation),
						 FIELD(AlterTableStmt, cmds));
		case T_IndexStmt:
			return treat(((IndexStmt *) node)->concurrent ? TREAT_CONCURRENT
														  : TREAT_PACED,
						 FIELD(IndexStmt, relation), NULL);
		case T_RenameStmt:
			if (((RenameStmt *) node)->renameType == OBJECT_DATABASE)
				return (Statement){TREAT_UNWATCHED};
			return paced(FIELD(RenameStmt, relation));
		case T_DropStmt:
			return classify_drop((DropStmt *) node);
		case T_ClusterStmt:
			return classify_rebuild(clustered_table((ClusterStmt *) node),
									((ClusterStmt *) node)->params);
		case T_ReindexStmt:
			return classify_rebuild(((ReindexStmt *) node)->relation,
									((ReindexStmt *) node)->params);
		case T_LockStmt:
			return classify_lock((LockStmt *) node, outside_block);
		case T_CommentStmt:
			return classify_comment((CommentStmt *) node);
		case T_CopyStmt:
			return treat(TREAT_PLAIN, FIELD(CopyStmt, relation), NULL);
		case T_VacuumStmt:
			return treat(TREAT_PLAIN, FIELD(VacuumStmt, rels), NULL);
		case T_AlterDatabaseStmt:
		case T_CreatedbStmt:
		case T_DropdbStmt:
			/* Our ticker would cut short their wait for a database's users. */
			return (Statement){TREAT_UNWATCHED};
		default:
			return (Statement){TREAT_PLAIN};
	}
}

/*
 * A guess from the names in the statement.  If it wrongly says no, the
 * statement stalls nobody for longer; it only loses its retries.
 */
bool
statement_can_be_blocked(const Statement *statement)
{
	ListCell *cell;

	foreach(cell, statement->tables)
	{
		if (relation_is_old(relation_find(lfirst(cell))))
			return true;
	}
	return statement->locks_more;
}

/* The OIDs of the tables that it names or whose indexes it names, with their children. */
List *
statement_tables(const Statement *statement)
{
	List *tables = NIL;
	ListCell *cell;

	foreach(cell, statement->tables)
	{
		Oid relid = relation_find(lfirst(cell));
		Oid indexed = IndexGetRelation(relid, true);

		tables =
			list_concat(tables,
						relation_family(OidIsValid(indexed) ? indexed : relid));
	}
	return tables;
}

/* Does it rename or drop one? */
bool
statement_moves_columns(const Node *node)
{
	ListCell *cell;

	foreach(cell, IsA(node, AlterTableStmt)
					  ? ((const AlterTableStmt *) node)->cmds
					  : NIL)
	{
		if (lfirst_node(AlterTableCmd, cell)->subtype == AT_DropColumn)
			return true;
	}
	return IsA(node, RenameStmt) &&
		   ((const RenameStmt *) node)->renameType == OBJECT_COLUMN;
}
