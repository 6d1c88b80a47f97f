/*
 * hazard.c
 *	  The early warning: statements that would stall a big, busy table.
 *
 * The parse tree misleads about cost: a change of type may be free, or may check
 * every row.  So we look at what the statement has done.  It has read a whole
 * table if the table's count of sequential scans has risen, and has rewritten it
 * if its file is another.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/pg_class.h"
#include "catalog/pg_depend.h"
#include "catalog/pg_inherits.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "parser/parse_type.h"
#include "utils/fmgroids.h"
#include "utils/fmgrprotos.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "plan/advice.h"
#include "ddl/hazard.h"
#include "pace/wording.h"
#include "pace/watch.h"
#include "server/relation.h"
#include "server/transaction.h"
#include "state/config.h"

typedef struct Baseline
{
	Oid relid;
	int64 scans;
	Oid file;
} Baseline;

static Baseline
measure(Oid relid)
{
	HeapTuple row = SearchSysCache1(RELOID, ObjectIdGetDatum(relid));
	Baseline now = {relid};

	if (HeapTupleIsValid(row))
	{
		now.file = ((Form_pg_class) GETSTRUCT(row))->relfilenode;
		ReleaseSysCache(row);
		now.scans = DatumGetInt64(DirectFunctionCall1(pg_stat_get_xact_numscans,
													  ObjectIdGetDatum(relid)));
	}
	return now;
}

static bool
is_blocked(Oid relid)
{
	LOCKTAG tag;

	SET_LOCKTAG_RELATION(tag, MyDatabaseId, relid);
	return lockmgr_held_against(&tag, RowExclusiveLock);
}

static List *
add_baseline(List *baselines, Oid relid)
{
	char kind = get_rel_relkind(relid);
	Baseline *baseline;

	if ((kind != RELKIND_RELATION && kind != RELKIND_MATVIEW) ||
		get_rel_persistence(relid) == RELPERSISTENCE_TEMP ||
		!relation_is_old(relid))
		return baselines;
	baseline = palloc(sizeof(Baseline));
	*baseline = measure(relid);
	return lappend(baselines, baseline);
}

/* The tables that have a column of a domain. */
static List *
users_of_domain(List *name)
{
	Oid domain = LookupTypeNameOid(NULL, makeTypeNameFromNameList(name), true);
	Relation pg_depend = table_open(DependRelationId, AccessShareLock);
	List *tables = NIL;
	ScanKeyData keys[2];
	SysScanDesc scan;
	HeapTuple row;

	ScanKeyInit(&keys[0], Anum_pg_depend_refclassid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(TypeRelationId));
	ScanKeyInit(&keys[1], Anum_pg_depend_refobjid, BTEqualStrategyNumber,
				F_OIDEQ, ObjectIdGetDatum(domain));
	scan = systable_beginscan(pg_depend, DependReferenceIndexId, true, NULL, 2,
							  keys);
	while ((row = systable_getnext(scan)) != NULL)
	{
		if (((Form_pg_depend) GETSTRUCT(row))->classid == RelationRelationId)
			tables =
				lappend_oid(tables, ((Form_pg_depend) GETSTRUCT(row))->objid);
	}
	systable_endscan(scan);
	table_close(pg_depend, AccessShareLock);
	return tables;
}

List *
hazard_before_statement(const UtilityCall *call, const Statement *statement)
{
	const Node *node = call->statement->utilityStmt;
	List *tables = NIL;
	List *baselines = NIL;
	ListCell *cell;

	/* TRUNCATE gives a new file, and indexes that, in no time. */
	if (ddl_rollback_limit() == FOREVER ||
		statement->treatment == TREAT_CONCURRENT || IsA(node, TruncateStmt) ||
		IsA(node, DropStmt) || IsA(node, LockStmt))
		return NIL;

	if (IsA(node, AlterDomainStmt))
		tables = users_of_domain(((const AlterDomainStmt *) node)->typeName);
	tables = list_concat(tables, statement_tables(statement));
	foreach(cell, tables)
		baselines = add_baseline(baselines, lfirst_oid(cell));
	return baselines;
}

List *
hazard_before_query(const QueryDesc *query)
{
	List *baselines = NIL;
	ListCell *cell;

	if (ddl_rollback_limit() == FOREVER)
		return NIL;

	foreach(cell, query->plannedstmt->rtable)
	{
		const RangeTblEntry *entry = lfirst(cell);

		if (entry->rtekind == RTE_RELATION && is_blocked(entry->relid))
			baselines = add_baseline(baselines, entry->relid);
	}
	return baselines;
}

/* A loop of queries would otherwise draw a warning for each. */
static bool
is_repeated(Oid relid, const PlannedStmt *statement)
{
	static uint32 transaction;
	static Oid table;
	bool repeated = transaction == transaction_number() && table == relid;

	if (statement->utilityStmt != NULL)
		return false;
	transaction = transaction_number();
	table = relid;
	return repeated;
}

static void
warn(Oid relid, bool rewrote, Subject *subject, const char *why)
{
	const char *advice = advice_hint(advice_for(subject, why, false));
	Label label;

	if (is_repeated(relid, subject->statement) ||
		!ddl_label_table(&label, relid))
		return;

	events_record(EVENT_DDL_HAZARD, &label, GetOuterUserId(), 0, NIL);
	report_complaint(
		WARNING,
		(Complaint){
			ERRCODE_WARNING,
			psprintf("this statement %s all of table %s while blocking it",
					 rewrote ? "rewrote" : "read", ddl_label_quoted(&label)),
			"On a big table with traffic, the migration would be rolled back.",
			advice != NULL ? advice : ADVICE_COMMIT_SOONER,
			"coord_ddl_hazard"});
}

/* One warning for a statement is enough. */
void
hazard_after(List *baselines, Subject *subject, const char *why)
{
	ListCell *cell;

	foreach(cell, baselines)
	{
		const Baseline *before = lfirst(cell);
		Baseline now = measure(before->relid);

		/* A rewrite needs no look at the lock, which VACUUM FULL has let go. */
		bool rewrote = OidIsValid(now.file) && now.file != before->file;

		if (rewrote || (now.scans > before->scans && is_blocked(before->relid)))
		{
			warn(before->relid, rewrote, subject, why);
			return;
		}
	}
}
