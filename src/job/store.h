/*
 * store.h
 *	  The rows of coord_ddl_job_store.
 */
#ifndef DBCOORD_JOB_STORE_H
#define DBCOORD_JOB_STORE_H

#include "utils/uuid.h"

#include "server/rowlock.h"
#include "server/write.h"

#define JOB_STORE "coord_ddl_job_store"

typedef enum JobColumn
{
	JOB_ID,
	JOB_TABLE_NAME,
	JOB_NAME,
	JOB_KIND,
	JOB_DEFINITION,
	JOB_EXTRAS,
	JOB_SEARCH_PATH,
	JOB_QUEUED_AT,
	JOB_ATTEMPTS,
	JOB_PID,
	JOB_ERROR,
	JOB_ERROR_CODE,
	JOB_ORIGIN,
	JOB_RELID,
	JOB_OBJECT,
	JOB_XID,
	JOB_GUARD,
	JOB_BACKGROUND,
	JOB_INTERRUPTIONS,
	JOB_COLUMNS
} JobColumn;

/* What has become of a job's index or constraint. */
typedef enum Finding
{
	OBJECT_MISSING, /* a dump has left it out, or its build has failed */
	OBJECT_PENDING,
	OBJECT_BUILT, /* an index that is valid, but not for old snapshots */
	OBJECT_FINISHED
} Finding;

/* A copy of a row.  Strings are never NULL but for the last three. */
typedef struct Job
{
	pg_uuid_t id;
	TimestampTz queued_at; /* the start of its transaction, which jobs share */
	int attempts;
	int interruptions; /* how often its process has died at it */
	int pid;		   /* that last began it, or 0 */
	int64 guard;	   /* the key of the guard that it was queued under, or 0 */
	bool background;   /* no release waits for it */

	/* Valid only in the database that queued the job: */
	Oid relid;
	Oid object; /* InvalidOid if it has not been seen there */
	uint64 xid; /* that queued it, with its epoch; or 0 */

	char *kind_name;
	char *table_name;
	char *name;
	char *definition;
	char *extras; /* the statements that complete the definition */
	char *search_path;
	char *error; /* public, so see job_read_error */
	char *error_code;
	char *origin;

	RowUsers users; /* set by jobs_read; no worker can begin while it has any */

	/* Not stored, but set by job_find: */
	const struct JobKind *kind; /* NULL if it is of a later release */
	Finding finding;
	Oid found;
} Job;

#define JOB_FAILURE (COLUMN_BIT(JOB_ERROR) | COLUMN_BIT(JOB_ERROR_CODE))

extern bool job_store_is_writing;

extern Oid job_store_oid(void);
extern void job_store_require(void);
extern Relation job_store_open(LOCKMODE mode);
extern Relation job_store_try_open(void);

extern Job *job_from_row(Relation store, HeapTuple tuple);
extern List *jobs_read(Relation store);
extern Job *job_reread(Relation store, const Job *job);
extern void job_insert(Relation store, const Job *job);
extern bool job_update(Relation store, const Job *job, uint32 columns,
					   bool wait);
extern void job_delete(Relation store, const Job *job);
extern HeapTuple job_changed_row(Relation store, HeapTuple tuple,
								 const Job *job, uint32 columns);

#endif /* DBCOORD_JOB_STORE_H */
