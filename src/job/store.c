/*
 * store.c
 *	  The rows of coord_ddl_job_store.
 *
 * Reads see the latest committed rows and our own, at any isolation level.  The
 * worker and a migration may change a job at the same time, so each writes only
 * its own columns, to the latest version.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "job/store.h"
#include "server/latest.h"
#include "server/relation.h"

static const TableShape shape = {
	JOB_STORE, JOB_COLUMNS,
	(const Oid[]){UUIDOID, TEXTOID, TEXTOID, TEXTOID, TEXTOID, TEXTOID, TEXTOID,
				  TIMESTAMPTZOID, INT4OID, INT4OID, TEXTOID, TEXTOID, TEXTOID,
				  OIDOID, OIDOID, INT8OID, INT8OID, BOOLOID, INT4OID}};

/* Tells the table's trigger that a write is ours.  The trigger clears it. */
bool job_store_is_writing;

typedef struct Row
{
	Datum values[JOB_COLUMNS];
	bool nulls[JOB_COLUMNS];
} Row;

/*
 * InvalidOid if this database can have no jobs, as before the update to 1.2.
 *
 * Whoever owns the store can write any job, and so borrow any owner's rights.  An
 * installer who is no superuser could add a table of that name to version 1.0.
 */
Oid
job_store_oid(void)
{
	Oid relid = own_relation_if_installed(shape.name);
	FormData_pg_class store = relation_form(relid);

	return store.relnatts >= JOB_COLUMNS && superuser_arg(store.relowner)
			   ? relid
			   : InvalidOid;
}

void
job_store_require(void)
{
	if (!OidIsValid(job_store_oid()))
		ereport(
			ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg("jobs are on hold in this database"),
			errdetail(
				"Table \"%s\" is of an earlier release, or no superuser owns it.",
				JOB_STORE),
			errhint("Run ALTER EXTENSION dbcoord UPDATE."));
}

/* NULL if this database can have no jobs. */
Relation
job_store_open(LOCKMODE mode)
{
	Oid relid = job_store_oid();

	return OidIsValid(relid) ? own_table_open(relid, mode, &shape) : NULL;
}

/* For reading, with AccessShareLock.  NULL also if that needs a wait. */
Relation
job_store_try_open(void)
{
	Oid relid = job_store_oid();

	return OidIsValid(relid)
			   ? own_table_try_open(relid, AccessShareLock, &shape, NULL)
			   : NULL;
}

static char *
string_at(const Row *row, JobColumn column, char *if_null)
{
	return row->nulls[column] ? if_null
							  : TextDatumGetCString(row->values[column]);
}

Job *
job_from_row(Relation store, HeapTuple tuple)
{
	Job *job = palloc0(sizeof(Job));
	Row row;

	for (int i = 0; i < JOB_COLUMNS; i++)
	{
		row.values[i] =
			heap_getattr(tuple, i + 1, RelationGetDescr(store), &row.nulls[i]);
		if (row.nulls[i])
			row.values[i] = 0;
	}

	if (!row.nulls[JOB_ID])
		job->id = *DatumGetUUIDP(row.values[JOB_ID]);
	job->queued_at = DatumGetTimestampTz(row.values[JOB_QUEUED_AT]);
	job->attempts = DatumGetInt32(row.values[JOB_ATTEMPTS]);
	job->pid = DatumGetInt32(row.values[JOB_PID]);
	job->relid = DatumGetObjectId(row.values[JOB_RELID]);
	job->object = DatumGetObjectId(row.values[JOB_OBJECT]);
	job->xid = DatumGetInt64(row.values[JOB_XID]);
	job->guard = DatumGetInt64(row.values[JOB_GUARD]);
	job->background = DatumGetBool(row.values[JOB_BACKGROUND]);
	job->interruptions = DatumGetInt32(row.values[JOB_INTERRUPTIONS]);
	job->kind_name = string_at(&row, JOB_KIND, "");
	job->table_name = string_at(&row, JOB_TABLE_NAME, "");
	job->name = string_at(&row, JOB_NAME, "");
	job->definition = string_at(&row, JOB_DEFINITION, "");
	job->extras = string_at(&row, JOB_EXTRAS, "");
	job->search_path = string_at(&row, JOB_SEARCH_PATH, "");
	job->error = string_at(&row, JOB_ERROR, NULL);
	job->error_code = string_at(&row, JOB_ERROR_CODE, NULL);
	job->origin = string_at(&row, JOB_ORIGIN, NULL);
	return job;
}

static void
put_string(Row *row, JobColumn column, const char *string)
{
	row->nulls[column] = string == NULL;
	row->values[column] = string != NULL ? CStringGetTextDatum(string) : 0;
}

static Row
row_from_job(const Job *job)
{
	Row row = {{[JOB_ID] = UUIDPGetDatum(&job->id),
				[JOB_QUEUED_AT] = TimestampTzGetDatum(job->queued_at),
				[JOB_ATTEMPTS] = Int32GetDatum(job->attempts),
				[JOB_PID] = Int32GetDatum(job->pid),
				[JOB_RELID] = ObjectIdGetDatum(job->relid),
				[JOB_OBJECT] = ObjectIdGetDatum(job->object),
				[JOB_XID] = Int64GetDatum(job->xid),
				[JOB_GUARD] = Int64GetDatum(job->guard),
				[JOB_BACKGROUND] = BoolGetDatum(job->background),
				[JOB_INTERRUPTIONS] = Int32GetDatum(job->interruptions)},
			   {[JOB_PID] = job->pid == 0,
				[JOB_RELID] = !OidIsValid(job->relid),
				[JOB_OBJECT] = !OidIsValid(job->object)}};

	put_string(&row, JOB_KIND, job->kind_name);
	put_string(&row, JOB_TABLE_NAME, job->table_name);
	put_string(&row, JOB_NAME, job->name);
	put_string(&row, JOB_DEFINITION, job->definition);
	put_string(&row, JOB_EXTRAS, job->extras);
	put_string(&row, JOB_SEARCH_PATH, job->search_path);
	put_string(&row, JOB_ERROR, job->error);
	put_string(&row, JOB_ERROR_CODE, job->error_code);
	put_string(&row, JOB_ORIGIN, job->origin);
	return row;
}

/* A copy of a row, with these columns from a job. */
HeapTuple
job_changed_row(Relation store, HeapTuple tuple, const Job *job, uint32 columns)
{
	Row row = row_from_job(job);

	for (int i = 0, number = 1; i < JOB_COLUMNS; i++, number++)
	{
		if (columns & COLUMN_BIT(i))
			tuple = heap_modify_tuple_by_cols(tuple, RelationGetDescr(store), 1,
											  &number, &row.values[i],
											  &row.nulls[i]);
	}
	return tuple;
}

static int
compare_ages(const ListCell *a, const ListCell *b)
{
	return timestamp_cmp_internal(((Job *) lfirst(a))->queued_at,
								  ((Job *) lfirst(b))->queued_at);
}

/* All Jobs, the oldest first. */
List *
jobs_read(Relation store)
{
	List *jobs = NIL;
	LatestScan scan;
	HeapTuple row;

	latest_begin(&scan, store, NULL, 0, NULL);
	while ((row = latest_next(&scan)) != NULL)
	{
		Job *job = job_from_row(store, row);

		job->users = row_users(store, &row->t_self);
		job->users.self |= TransactionIdIsCurrentTransactionId(
			HeapTupleHeaderGetXmin(row->t_data));
		jobs = lappend(jobs, job);
	}
	latest_end(&scan);

	/* An older view of the catalogs would lack the objects of the newest jobs. */
	InvalidateCatalogSnapshot();
	list_sort(jobs, compare_ages);
	return jobs;
}

static HeapTuple
find_row(LatestScan *scan, Relation store, const Job *job)
{
	ScanKeyData key;

	ScanKeyInit(&key, JOB_ID + 1, BTEqualStrategyNumber, F_UUID_EQ,
				UUIDPGetDatum(&job->id));
	latest_begin(scan, store, JOB_STORE "_pkey", 1, &key);
	return latest_next(scan);
}

/* NULL if it is gone. */
Job *
job_reread(Relation store, const Job *job)
{
	LatestScan scan;
	HeapTuple row = find_row(&scan, store, job);
	Job *fresh = row != NULL ? job_from_row(store, row) : NULL;

	latest_end(&scan);
	return fresh;
}

/* Lock a job's latest version.  TM_Deleted if it is gone, or TM_WouldBlock. */
static TM_Result
lock_job(Relation store, const Job *job, ItemPointer tid, bool wait)
{
	for (;;)
	{
		LatestScan scan;
		HeapTuple row = find_row(&scan, store, job);
		TM_Result result = TM_Deleted;

		if (row != NULL)
		{
			*tid = row->t_self;
			result = row_lock(store, tid, wait);
		}
		latest_end(&scan);
		if (row == NULL || result == TM_Ok || result == TM_WouldBlock)
			return result;
		CHECK_FOR_INTERRUPTS();
	}
}

/* With no "tid" it inserts, and with no columns it deletes. */
static void
write_job(Relation store, const Job *job, ItemPointer tid, uint32 columns)
{
	Row row = row_from_job(job);

	job_store_is_writing = true;
	PG_TRY();
	{
		if (tid == NULL)
			row_insert(store, &shape, row.values, row.nulls);
		else if (columns != 0)
			row_update(store, tid, columns, row.values, row.nulls);
		else
			row_delete(store, tid);
	}
	PG_FINALLY();
	{
		job_store_is_writing = false;
	}
	PG_END_TRY();
}

void
job_insert(Relation store, const Job *job)
{
	write_job(store, job, NULL, 0);
}

/*
 * This and the next do nothing to a job that is gone.  False if it was not to
 * wait, and another transaction is using the row.
 */
bool
job_update(Relation store, const Job *job, uint32 columns, bool wait)
{
	ItemPointerData tid;
	TM_Result result =
		columns != 0 ? lock_job(store, job, &tid, wait) : TM_Deleted;

	if (result == TM_Ok)
		write_job(store, job, &tid, columns);
	return result != TM_WouldBlock;
}

void
job_delete(Relation store, const Job *job)
{
	ItemPointerData tid;

	if (lock_job(store, job, &tid, true) == TM_Ok)
		write_job(store, job, &tid, 0);
}
