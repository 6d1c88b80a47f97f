/*
 * hazard.c
 *	  The check and the early warning: what would stall a big, busy table.
 *
 * A hazard is work that grows with a table, done while any table is blocked.  It
 * goes to the log of dbcoord-run --check, or else draws a warning.
 *
 * The parse tree misleads about cost: a change of type may be free, or may check
 * every row.  So we look at what a statement has done.  It has read a whole table if
 * the table's count of sequential scans has risen, and has rewritten it if its file
 * is another.  A query is judged by its plan.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "catalog/dependency.h"
#include "catalog/pg_inherits.h"
#include "common/hashfn.h"
#include "common/string.h"
#include "miscadmin.h"
#include "parser/parsetree.h"
#include "port/pg_bitutils.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "base/compat.h"
#include "ddl/hazard.h"
#include "ddl/online.h"
#include "pace/watch.h"
#include "pace/wording.h"
#include "plan/scans.h"
#include "server/before.h"
#include "server/lockmgr.h"
#include "server/relation.h"
#include "server/transaction.h"
#include "state/config.h"
#include "state/runlog.h"

typedef struct Baseline
{
	Oid relid;
	int64 scans;
	Oid file;
} Baseline;

typedef struct Hazard
{
	Oid worked; /* the table that the work grows with */
	bool rewrote;
	Oid blocked;
	LOCKMODE mode;
} Hazard;

/* A table that a query within the current statement has scanned. */
static Oid scanned_within;

static bool
is_looking(void)
{
	return config_check != CHECK_NONE || ddl_rollback_limit() != FOREVER;
}

/* Tools read their own records in the middle of a migration, and those stay small. */
static bool
is_bookkeeping(Oid relid, const char *name)
{
	static const char *const endings[] = {
		"migrations",		 "migrations_lock",		   "migration_versions",
		"MigrationsHistory", "alembic_version",		   "flyway_schema_history",
		"databasechangelog", "databasechangeloglock",  "goose_db_version",
		"SequelizeMeta",	 "atlas_schema_revisions", "django_content_type"};
	bool found = strncmp(name, "coord_", strlen("coord_")) == 0 &&
				 OidIsValid(getExtensionOfObject(RelationRelationId, relid));

	for (int i = 0; i < (int) lengthof(endings); i++)
		found |= pg_str_endswith(name, endings[i]);
	return found;
}

/* A table's pg_class row from before the transaction, if traffic may use it. */
static const FormData_pg_class *
in_service(Oid relid)
{
	const FormData_pg_class *form =
		relid >= FirstNormalObjectId && !runlog_is_new(relid)
			? relation_before(relid)
			: NULL;

	return form != NULL && form->relpersistence != RELPERSISTENCE_TEMP &&
				   !is_bookkeeping(relid, NameStr(form->relname))
			   ? form
			   : NULL;
}

static bool
may_be_big(Oid relid)
{
	return get_rel_relkind(relid) != RELKIND_SEQUENCE &&
		   (in_service(relid) != NULL || runlog_is_filled(relid));
}

/* Our strongest lock on it, if that keeps its users out.  Views have only readers. */
static LOCKMODE
blocking_mode(Oid relid)
{
	const FormData_pg_class *form = in_service(relid);
	LOCKMODE mode = pg_leftmost_one_pos32(relation_locks(relid) | 1);

	if (form == NULL || mode < ShareLock ||
		strchr(mode == AccessExclusiveLock ? "rpfSmv" : "rpfS",
			   form->relkind) == NULL)
		return NoLock;
	return mode;
}

/* Of several, name the one that is worked on, or else a table. */
static bool
find_blocked(Hazard *hazard)
{
	ListCell *cell;

	foreach(cell,
			lcons_oid(hazard->worked, relations_locked(WRITE_BLOCKING_MODES)))
	{
		LOCKMODE mode = blocking_mode(lfirst_oid(cell));

		if (mode == NoLock)
			continue;
		hazard->blocked = lfirst_oid(cell);
		hazard->mode = mode;
		if (hazard->blocked == hazard->worked ||
			get_rel_relkind(hazard->blocked) == RELKIND_RELATION)
			break;
	}
	return hazard->mode != NoLock;
}

/* A blocked relation may have been dropped. */
static char *
name_of(Oid relid)
{
	FormData_pg_class form = relation_form(relid);

	if (!OidIsValid(form.oid))
		form = *relation_before(relid);
	return quote_qualified_identifier(get_namespace_name(form.relnamespace),
									  NameStr(form.relname));
}

/* A loop would otherwise tell of its hazard each time round. */
static bool
is_repeated(const Hazard *hazard, const char *statement)
{
	static uint32 transaction;
	static uint32 last;
	uint32 now = hazard->worked;
	bool repeated;

	if (statement != NULL)
		now ^= string_hash(statement, MaxAllocSize);
	repeated = transaction == transaction_number() && last == now;
	transaction = transaction_number();
	last = now;
	return repeated;
}

/* A migration accepts its hazards by raising the limit, as production demands. */
static void
write_to_log(const Hazard *hazard, const char *statement, Advice advice)
{
	bool accepted = config_ddl_max_stall >
					atoi(GetConfigOptionResetString("dbcoord.ddl_max_stall"));
	StringInfo sql = makeStringInfo();
	ListCell *cell;

	foreach(cell, advice.online_sql)
		appendStringInfo(sql, "%s%s", sql->len > 0 ? ", " : "",
						 json_string(lfirst(cell)));
	runlog_must_write(psprintf(
		"{\"statement\": %s, \"table\": %s, \"lock\": \"%s\", \"work\": %s, \"advice\": %s, \"online_sql\": %s, \"accepted\": %s}",
		json_string(statement + strspn(statement, " \t\r\n")),
		json_string(name_of(hazard->blocked)),
		GetLockmodeName(DEFAULT_LOCKMETHOD, hazard->mode),
		json_string(psprintf("%s %s", hazard->rewrote ? "rewrites" : "scans",
							 name_of(hazard->worked))),
		json_string(advice.advice),
		sql->len > 0 ? psprintf("[%s]", sql->data) : "null",
		accepted ? "true" : "false"));
}

static void
tell(const Hazard *hazard, const char *statement, Advice advice)
{
	Label label;

	if (advice.advice == NULL)
		advice.advice = ADVICE_COMMIT_SOONER;
	if (config_check != CHECK_NONE)
	{
		write_to_log(hazard, statement, advice);
		return;
	}

	if (!ddl_label_table(&label, hazard->worked))
		return;
	events_record(EVENT_DDL_HAZARD, &label, GetOuterUserId(), 0, NIL);
	report_complaint(
		WARNING,
		(Complaint){
			ERRCODE_WARNING,
			psprintf("this statement %s all of table %s while blocking %s",
					 hazard->rewrote ? "rewrote" : "read",
					 ddl_label_quoted(&label),
					 hazard->blocked == hazard->worked
						 ? "it"
						 : name_of(hazard->blocked)),
			"On a big table with traffic, the migration would be rolled back.",
			advice_hint(advice), "coord_ddl_hazard"});
}

static Baseline
measure(Oid relid)
{
	return (
		Baseline){relid,
				  DatumGetInt64(DirectFunctionCall1(pg_stat_get_xact_numscans,
													ObjectIdGetDatum(relid))),
				  relation_form(relid).relfilenode};
}

static List *
all_relations(void)
{
	Relation pg_class = table_open(RelationRelationId, AccessShareLock);
	TableScanDesc scan = table_beginscan_catalog(pg_class, 0, NULL);
	List *relations = NIL;
	HeapTuple row;

	while ((row = heap_getnext(scan, ForwardScanDirection)) != NULL)
		relations =
			lappend_oid(relations, ((Form_pg_class) GETSTRUCT(row))->oid);
	table_endscan(scan);
	table_close(pg_class, AccessShareLock);
	return relations;
}

/* A rebuild may commit after each table, and so hold no lock when it returns. */
static bool
is_rebuild(const Node *node)
{
	return IsA(node, VacuumStmt) || IsA(node, ClusterStmt) ||
		   IsA(node, ReindexStmt);
}

/* The check must not pass a statement whose work it cannot see. */
static void
note_statement(const Node *node, List *tables)
{
	Oid table = tables != NIL ? linitial_oid(tables) : InvalidOid;
	const char *blind = NULL;

	if (!runlog_is_home())
		blind = "The command changed another database than this one.";
	else if ((IsA(node, IndexStmt) || IsA(node, AlterTableStmt)) &&
			 list_length(tables) == 1 && in_service(table) &&
			 get_rel_relkind(table) == RELKIND_PARTITIONED_TABLE)
		blind = psprintf(
			"Table %s needs a partition, to show what is done to its rows.",
			name_of(table));
	runlog_must_write(
		psprintf("{\"ddl\": true, \"blind\": %s}", json_string(blind)));
}

/* Returns the Baselines of the tables that it may work on. */
List *
hazard_before_statement(const Node *node, Statement statement)
{
	List *tables;
	List *baselines = NIL;
	ListCell *cell;

	scanned_within = InvalidOid;
	if (!is_looking())
		return NIL;

	/* The table that a foreign key refers to is only probed. */
	if (IsA(node, AlterTableStmt) && ((AlterTableStmt *) node)->cmds != NIL &&
		linitial_node(AlterTableCmd, ((AlterTableStmt *) node)->cmds)
				->subtype != AT_AttachPartition)
		statement.tables = list_make1(linitial(statement.tables));
	tables = statement_tables(&statement);
	if (config_check != CHECK_NONE && statement.treatment >= TREAT_PACED)
		note_statement(node, tables);

	/* TRUNCATE gives a new file, and indexes that, in no time. */
	if (statement.treatment == TREAT_CONCURRENT || IsA(node, TruncateStmt) ||
		IsA(node, DropStmt) || IsA(node, LockStmt) ||
		(IsA(node, RefreshMatViewStmt) &&
		 ((RefreshMatViewStmt *) node)->skipData))
		return NIL;
	if (IsA(node, AlterDomainStmt) || IsA(node, AlterTableMoveAllStmt) ||
		(is_rebuild(node) && statement.tables == NIL))
		tables = all_relations();

	foreach(cell, tables)
	{
		char kind = get_rel_relkind(lfirst_oid(cell));

		if ((kind == RELKIND_RELATION || kind == RELKIND_MATVIEW) &&
			may_be_big(lfirst_oid(cell)))
		{
			baselines = lappend(baselines, palloc(sizeof(Baseline)));
			*(Baseline *) llast(baselines) = measure(lfirst_oid(cell));
		}
	}
	return baselines;
}

/* For a statement that was not online.  One hazard for it is enough. */
void
hazard_after_statement(List *baselines, Subject *subject, const char *why)
{
	const Node *node = subject->statement->utilityStmt;
	Hazard hazard = {0};
	ListCell *cell;

	if (IsA(node, AlterTableStmt) || IsA(node, CreateTableAsStmt) ||
		IsA(node, RefreshMatViewStmt))
		hazard.worked = scanned_within;
	if (OidIsValid(hazard.worked) && IsA(node, CreateTableAsStmt))
		runlog_note_filled(
			relation_find(((CreateTableAsStmt *) node)->into->rel));

	foreach(cell, baselines)
	{
		const Baseline *before = lfirst(cell);
		Baseline now = measure(before->relid);
		bool rewrote = OidIsValid(now.file) && now.file != before->file;

		if (!rewrote && now.scans == before->scans)
			continue;
		hazard = (Hazard){now.relid, rewrote};
		if (is_rebuild(node) && in_service(now.relid))
			hazard = (Hazard){now.relid, rewrote, now.relid,
							  rewrote ? AccessExclusiveLock : ShareLock};
		break;
	}
	if (OidIsValid(hazard.worked) && find_blocked(&hazard))
		tell(&hazard, advice_statement_text(subject),
			 advice_for(subject, why, false));
}

/*
 * The SELECT of an ORM's loop.  With rows, the loop would fill the transaction's
 * new tables or write this one, after which nothing on it could be done ahead.
 */
static void
assume_loop(Oid table, bool found_rows)
{
	ListCell *cell;

	foreach(cell, lockmgr_my_locks())
	{
		const LOCKTAG *tag = &((HeldLock *) lfirst(cell))->tag;

		if (tag->locktag_type == LOCKTAG_RELATION &&
			!relation_is_old(tag->locktag_field2))
			runlog_note_filled(tag->locktag_field2);
	}
	if (!found_rows)
		LockRelationOid(table, RowExclusiveLock);
}

/* The subject is NULL if the query is part of a paced statement. */
void
hazard_after_query(const QueryDesc *query, Subject *subject)
{
	const PlannedStmt *plan = query->plannedstmt;
	bool fills;
	int target = first_result_relation(plan);
	Hazard hazard = {0};
	ListCell *cell;

	/* Once it has finished, its receiver may be gone. */
	if (!is_looking() || query->estate->es_finished)
		return;
	fills = query->dest->mydest == DestIntoRel ||
			query->dest->mydest == DestTransientRel;

	/* The query that checks a foreign key names its table first, and probes the other. */
	foreach(cell, scans_without_key(query))
	{
		if (!OidIsValid(hazard.worked) && may_be_big(lfirst_oid(cell)) &&
			(subject != NULL || fills ||
			 lfirst_oid(cell) == rt_fetch(1, plan->rtable)->relid))
			hazard.worked = lfirst_oid(cell);
	}
	if (!OidIsValid(hazard.worked))
		return;
	if (target > 0 && plan->commandType != CMD_DELETE &&
		plan->commandType != CMD_UPDATE)
		runlog_note_filled(rt_fetch(target, plan->rtable)->relid);
	if (config_check != CHECK_NONE && subject != NULL && !fills &&
		plan->commandType == CMD_SELECT && !IsA(plan->planTree, Agg))
		assume_loop(hazard.worked, query->estate->es_processed > 0);

	/* A big table would not have been blocked for its index. */
	if (subject == NULL || fills)
		scanned_within = hazard.worked;
	else if (find_blocked(&hazard) &&
			 (config_check != CHECK_NONE || hazard.mode > ShareLock ||
			  online_excused() == 0) &&
			 !is_repeated(&hazard, config_check != CHECK_NONE
									   ? advice_statement_text(subject)
									   : NULL))
		tell(&hazard, advice_statement_text(subject),
			 advice_for(subject, NULL, false));
}

/* The transaction that queued this work has had to do it on the spot. */
void
hazard_of_job(Oid table, const char *definition)
{
	Hazard hazard = {table};

	if (is_looking() && find_blocked(&hazard))
		tell(
			&hazard, definition,
			(Advice){
				"This would be done after the commit, but a later statement of its transaction needs it. Commit before that statement."});
}
