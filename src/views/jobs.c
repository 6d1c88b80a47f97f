/*
 * jobs.c
 *	  The rows of the view coord_ddl_jobs.
 */
#include "postgres.h"

#include "utils/fmgrprotos.h"
#include "utils/lsyscache.h"

#include "job/await.h"
#include "job/failure.h"
#include "job/job.h"
#include "server/lockmgr.h"
#include "views/rows.h"

static void
show_job(Rows *rows, const Job *job, List *jobs)
{
	JobStatus status = job_status(job, jobs);
	bool readable = job_is_readable(job);
	int *pids = palloc(list_length(status.blockers) * sizeof(int));
	const char *detail;
	ListCell *cell;

	foreach(cell, status.blockers)
		pids[foreach_current_index(cell)] = ((Blocker *) lfirst(cell))->pid;

	put_text(rows, get_rel_name(job->relid) != NULL
					   ? DatumGetCString(DirectFunctionCall1(
							 regclassout, ObjectIdGetDatum(job->relid)))
					   : job->table_name);
	put_text(rows, job->name);
	put_text(rows, job->kind != NULL ? job->kind->noun : job->kind_name);
	put_text(rows, readable ? job->definition : NULL);
	put_text(rows, job_state_names[status.state]);
	put(rows, Int32GetDatum(job->attempts));
	put_text(rows, readable && job->error != NULL ? job_read_error(job, &detail)
												  : NULL);
	put(rows, TimestampTzGetDatum(job->queued_at));
	put_if(rows, status.pid != 0, Int32GetDatum(status.pid));
	put_text(rows, status.phase);
	put_if(rows, status.progress >= 0, Float8GetDatum(status.progress));
	put_pids(rows, pids, list_length(status.blockers));
	rows_next(rows);
}

PG_FUNCTION_INFO_V1(dbcoord_ddl_jobs_1_2);
Datum
dbcoord_ddl_jobs_1_2(PG_FUNCTION_ARGS)
{
	Rows rows;
	List *jobs;
	ListCell *cell;

	rows_begin(&rows, fcinfo);
	job_store_require();
	jobs = jobs_find_all();
	foreach(cell, jobs)
		show_job(&rows, lfirst(cell), jobs);
	return 0;
}
