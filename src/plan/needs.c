/*
 * needs.c
 *	  What a statement needs finished, because it could tell the difference.
 *
 * Most statements treat an unbuilt index or an unvalidated constraint like any
 * other, and never meet a retired index.  These are the rest.
 */
#include "postgres.h"

#include "catalog/index.h"
#include "catalog/pg_class.h"
#include "catalog/pg_constraint.h"
#include "catalog/pg_index.h"
#include "optimizer/optimizer.h"

#include "base/compat.h"
#include "plan/needs.h"
#include "plan/traits.h"
#include "server/relation.h"

#define NEED_INDEXES (NEED_BUILT | NEED_GONE)

/* A parent's new constraint takes over a child's only if that one is valid. */
static int
needs_of_constraint(const Constraint *constraint, const Needs *needs)
{
	if (constraint->contype != CONSTR_CHECK &&
		constraint->contype != CONSTR_FOREIGN)
		return 0;

	/* A job would take one that replaces its own, and is to stay NOT VALID. */
	return constraint->skip_validation ||
				   (needs->tables != NIL &&
					relation_form(linitial_oid(needs->tables)).relhassubclass)
			   ? NEED_VALIDATED
			   : 0;
}

static void
add_needs_of_commands(Needs *needs, List *commands)
{
	bool any_column = false;
	ListCell *cell;

	foreach(cell, commands)
	{
		const AlterTableCmd *command = lfirst(cell);

		switch (command->subtype)
		{
			case AT_AlterColumnType:
				needs->columns = lappend(needs->columns, command->name);
				needs->needs |= NEED_INDEXES | NEED_VALIDATED;
				break;
			case AT_AddInherit:
				needs->needs |= NEED_VALIDATED;
				break;
			case AT_AddConstraint:
				needs->needs |=
					needs_of_constraint((Constraint *) command->def, needs);
				break;
			default:
				/* A PartitionCmd attaches, detaches, splits or merges. */
				if (command->subtype == AT_ClusterOn ||
					(command->def != NULL && IsA(command->def, PartitionCmd)))
				{
					any_column = true;
					needs->needs |= NEED_INDEXES | NEED_VALIDATED;
				}
				break;
		}
	}
	if (any_column)
		needs->columns = NIL;
}

/* A new table copies the indexes of its model or its parent. */
static int
needs_of_create(const CreateStmt *statement)
{
	ListCell *cell;

	foreach(cell, statement->tableElts)
	{
		if (IsA(lfirst(cell), TableLikeClause))
			return NEED_GONE;
	}
	return statement->partbound != NULL ? NEED_GONE : 0;
}

Needs
needs_of_statement(const Node *node, const Statement *statement)
{
	Needs needs = {0, statement_tables(statement)};

	if (statement->tables != NIL && needs.tables == NIL)
		return needs;

	switch (nodeTag(node))
	{
		case T_AlterTableStmt:
			add_needs_of_commands(&needs,
								  ((const AlterTableStmt *) node)->cmds);
			break;
		case T_IndexStmt: /* it adopts its partitions' indexes */
			if (get_rel_relkind(linitial_oid(needs.tables)) ==
				RELKIND_PARTITIONED_TABLE)
				needs.needs = NEED_INDEXES;
			break;
		case T_CreateStmt:
			needs.needs = needs_of_create((const CreateStmt *) node);
			break;
		case T_ClusterStmt:
			needs.needs = NEED_INDEXES | NEED_HISTORY;
			break;
		case T_ReindexStmt:
			needs.needs = NEED_INDEXES;
			break;
		case T_VacuumStmt:
			needs.needs = NEED_STATISTICS;
			break;
		case T_CopyStmt:
			if (((const CopyStmt *) node)->is_from)
				needs.needs = NEED_NO_REFUSAL;
			break;
		case T_RefreshMatViewStmt:
			needs.needs = NEED_NO_REFUSAL;
			break;

		/* What an index uses must not be dropped, or change its meaning. */
		case T_CreateFunctionStmt:
			if (((const CreateFunctionStmt *) node)->replace)
				needs.needs = NEED_NO_USERS;
			break;
		case T_DropStmt:
		case T_DropOwnedStmt:
		case T_AlterCollationStmt:
		case T_AlterExtensionStmt:
		case T_AlterFunctionStmt:
		case T_AlterOpFamilyStmt:
		case T_AlterTSConfigurationStmt:
		case T_AlterTSDictionaryStmt:
			if (statement->tables == NIL)
				needs.needs = NEED_NO_USERS;
			break;
		default:
			break;
	}
	return needs;
}

static List *
add_needs(List *list, int needs, List *tables)
{
	Needs *entry = palloc(sizeof(Needs));

	*entry = (Needs){needs, tables};
	return lappend(list, entry);
}

/*
 * A List of Needs.  A read of pg_class needs nothing: tools make one just before
 * they record a migration, where no wait may be.
 */
List *
needs_of_query(Query *query)
{
	List *needs = NIL;
	List *relations;
	List *items;
	bool has_row_security;
	ListCell *cell;

	extract_query_dependencies((Node *) query, &relations, &items,
							   &has_row_security);
	if (list_member_oid(relations, IndexRelationId))
		needs = add_needs(needs, NEED_INDEXES, NIL);
	if (list_member_oid(relations, ConstraintRelationId))
		needs = add_needs(needs, NEED_VALIDATED, NIL);

	if (!query->hasModifyingCTE &&
		(query->commandType == CMD_SELECT || query->commandType == CMD_DELETE))
		return needs;
	foreach(cell, relations)
	{
		if (relation_locks(lfirst_oid(cell)) & LOCKBIT_ON(RowExclusiveLock))
			needs = add_needs(needs, NEED_NO_REFUSAL,
							  relation_family(lfirst_oid(cell)));
	}
	return needs;
}

bool
needs_cover_table(const Needs *needs, Oid table)
{
	return needs->tables == NIL || list_member_oid(needs->tables, table);
}

/* Is the index on one of the columns that matter? */
bool
needs_cover_index(const Needs *needs, Oid index)
{
	ListCell *cell;

	foreach(cell, needs->columns)
	{
		AttrNumber column =
			get_attnum(IndexGetRelation(index, true), lfirst(cell));

		if (column > 0 && bms_is_member(column, index_columns(index)))
			return true;
	}
	return needs->columns == NIL;
}
