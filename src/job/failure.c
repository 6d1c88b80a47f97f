/*
 * failure.c
 *	  A job's error, and who may read it.
 *
 * Any error can quote a row.  The store must be readable by all, or it would fail
 * their dumps, so it has only the SQLSTATE.  The words are in a table of their own
 * that row security closes and nothing copies, and show to those who may read the
 * job's table.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xlog.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/rls.h"

#include "base/compat.h"
#include "job/failure.h"
#include "job/job.h"
#include "server/latest.h"

/* The ids of the jobs whose failure this connection has reported. */
static List *told;

#define PUBLIC_ERROR "see coord_ddl_jobs"

static const TableShape shape = {"coord_ddl_job_errors", 3,
								 (const Oid[]){UUIDOID, TEXTOID, TEXTOID}};

/* By a cancel. */
bool
job_is_paused(const Job *job)
{
	return job->error != NULL && job->error_code != NULL &&
		   strcmp(job->error_code, unpack_sql_state(ERRCODE_QUERY_CANCELED)) ==
			   0;
}

/* May the current role read all the rows of the job's table? */
bool
job_is_readable(const Job *job)
{
	return superuser() ||
		   (get_rel_name(job->relid) != NULL &&
			pg_class_aclcheck(job->relid, GetUserId(), ACL_SELECT) ==
				ACLCHECK_OK &&
			check_enable_rls(job->relid, InvalidOid, true) != RLS_ENABLED);
}

static Relation
open_errors(LOCKMODE mode)
{
	return own_table_open(own_relation_if_installed(shape.name), mode, &shape);
}

/* A copy of the job's row there, or NULL. */
static HeapTuple
find_error(Relation errors, const Job *job)
{
	ScanKeyData key;
	LatestScan scan;
	HeapTuple row;

	ScanKeyInit(&key, 1, BTEqualStrategyNumber, F_UUID_EQ,
				UUIDPGetDatum(&job->id));
	latest_begin(&scan, errors, NULL, 1, &key);
	row = heap_copytuple(latest_next(&scan));
	latest_end(&scan);
	return row;
}

/* The caller has locked the job's row, or is about to. */
void
job_forget_error(const Job *job)
{
	Relation errors;
	HeapTuple row;

	if (job->error == NULL)
		return;
	errors = open_errors(RowExclusiveLock);
	if ((row = find_error(errors, job)) != NULL)
		(void) row_delete_if_unused(errors, &row->t_self);
	table_close(errors, RowExclusiveLock);
}

/* The caller then stores JOB_FAILURE. */
void
job_set_error(Job *job, const char *code, const char *message,
			  const char *detail)
{
	Relation errors = open_errors(RowExclusiveLock);

	job_forget_error(job);
	row_insert(errors, &shape,
			   (Datum[]){UUIDPGetDatum(&job->id), CStringGetTextDatum(message),
						 detail != NULL ? CStringGetTextDatum(detail) : 0},
			   (bool[]){false, false, detail == NULL});
	table_close(errors, RowExclusiveLock);
	job->error = PUBLIC_ERROR;
	job->error_code = code != NULL ? pstrdup(code) : NULL;
}

/* For a row from a dump of release 1.1, which has the words themselves. */
void
job_hide_error(Job *job)
{
	if (job->error != NULL && strcmp(job->error, PUBLIC_ERROR) != 0)
		job_set_error(job, job->error_code, job->error, NULL);
}

static const char *
text_at(Relation errors, HeapTuple row, int column)
{
	bool isnull;
	Datum value = heap_getattr(row, column, RelationGetDescr(errors), &isnull);

	return isnull ? NULL : TextDatumGetCString(value);
}

/* What the current role may know of it.  Never NULL, but the detail may be. */
const char *
job_read_error(const Job *job, const char **detail)
{
	const char *message =
		psprintf("SQLSTATE %s",
				 job->error_code != NULL ? job->error_code : "55000");
	Relation errors;
	HeapTuple row;

	*detail = NULL;
	if (!job_is_readable(job) || RecoveryInProgress())
		return message;

	errors = open_errors(AccessShareLock);
	if ((row = find_error(errors, job)) != NULL)
	{
		message = text_at(errors, row, 2);
		*detail = text_at(errors, row, 3);
	}
	table_close(errors, AccessShareLock);
	return message;
}

/* Has this connection had a warning or an error about that job? */
bool
job_failure_was_told(const Job *job)
{
	ListCell *cell;

	foreach(cell, told)
	{
		if (memcmp(lfirst(cell), &job->id, sizeof(pg_uuid_t)) == 0)
			return true;
	}
	return false;
}

void
job_report_failure(int level, const Job *job)
{
	const char *code = job->error_code != NULL && !job_is_paused(job) &&
							   strlen(job->error_code) == 5
						   ? job->error_code
						   : "55000";
	const char *detail;
	const char *message = job_read_error(job, &detail);

	if (!job_failure_was_told(job))
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		told = lappend(told, memcpy(palloc(sizeof(pg_uuid_t)), &job->id,
									sizeof(pg_uuid_t)));
		MemoryContextSwitchTo(caller);
	}
	ereport(
		level,
		errcode(level < ERROR ? ERRCODE_WARNING
							  : MAKE_SQLSTATE(code[0], code[1], code[2],
											  code[3], code[4])),
		job_is_paused(job)
			? errmsg("the job of %s is paused", job_quoted(job))
			: errmsg("%s could not be finished: %s", job_quoted(job), message),
		detail != NULL ? errdetail_internal("%s", detail) : 0,
		errhint("%sCALL coord_ddl_finish() as the table's owner.",
				job_is_paused(job) ? "To go on, " : "Remove the cause, and "));
}
