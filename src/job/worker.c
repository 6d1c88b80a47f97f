/*
 * worker.c
 *	  The background workers, and when one is started.
 *
 * A transaction that queues a job starts a worker at once, which waits for that
 * transaction to end.  So a job is promised only if it has a slot, and it does not
 * matter how the transaction ends, or whether its client lives to see that.
 *
 * A worker does the database's jobs and exits.  If it is killed, or leaves for a
 * command on the whole database, it exits with 1 and the postmaster starts it
 * again.  After a restart of the server, the first use of dbcoord starts one.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_database.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/ipc.h"
#include "storage/lmgr.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "job/failure.h"
#include "job/helper.h"
#include "job/follow.h"
#include "job/job.h"
#include "job/runner.h"
#include "job/worker.h"
#include "server/process.h"
#include "state/duty.h"
#include "state/waitgraph.h"

#define WORKER_TYPE "dbcoord job"
#define RESTART_SECONDS 1

/* In one database, not counting those that are blocked. */
#define MAX_BUSY_WORKERS 2

/* In one database, blocked or not.  Migrations and queries need the other slots. */
#define MAX_WORKERS Max(max_worker_processes / 2, 3)

typedef struct Orders
{
	uint64 after_xid;
	dsm_handle mailbox;
	Oid role;
} Orders;

extern PGDLLEXPORT void dbcoord_lane_main(Datum database);

bool am_job_worker;

static bool engaged; /* a worker will see to this transaction's jobs */
static bool owed;	 /* but it has yet to be started */
static bool connected;

/* False if no slot is free.  With no "handle", it raises no error. */
bool
worker_start(uint64 after_xid, dsm_handle mailbox,
			 BackgroundWorkerHandle **handle)
{
	BackgroundWorker worker = {.bgw_name = WORKER_TYPE,
							   .bgw_type = WORKER_TYPE,
							   .bgw_flags =
								   BGWORKER_SHMEM_ACCESS |
								   BGWORKER_BACKEND_DATABASE_CONNECTION,
							   .bgw_start_time = BgWorkerStart_RecoveryFinished,
							   .bgw_restart_time = RESTART_SECONDS,
							   .bgw_library_name = "$libdir/dbcoord",
							   .bgw_function_name = "dbcoord_lane_main",
							   .bgw_main_arg = ObjectIdGetDatum(MyDatabaseId)};

	memcpy(worker.bgw_extra, &(Orders){after_xid, mailbox, GetSessionUserId()},
		   sizeof(Orders));
	return RegisterDynamicBackgroundWorker(&worker, handle);
}

/* How many other processes in this database have a duty. */
static int
count_others(Duty duty, bool if_blocked)
{
	int count = 0;

	for (int number = 0; number < MaxBackends; number++)
	{
		LOCKTAG tag;
		LOCKMODE mode;

		count += number != my_proc_number() && duty_has(number, duty) &&
				 proc_database(number) == MyDatabaseId &&
				 (if_blocked || !waitgraph_awaited(number, &tag, &mode));
	}
	return count;
}

/* Can this transaction count on a worker?  One that runs will free its slot. */
bool
worker_engage(void)
{
	if (engaged || helper_is_started() || am_job_worker)
		return true;
	engaged = worker_start(U64FromFullTransactionId(GetTopFullTransactionId()),
						   DSM_HANDLE_INVALID, NULL);
	if (!engaged)
		engaged = owed = count_others(DUTY_WORKER, true) > 0;
	return engaged;
}

/* Raises no error. */
void
worker_after_transaction(void)
{
	engaged = false;
	if (unlikely(owed))
		owed = !worker_start(0, DSM_HANDLE_INVALID, NULL);
}

/* Let those cancel this worker who may act as the table's owner. */
void
worker_answer_for(Oid table)
{
	Oid owner = relation_form(table).relowner;

	if (am_job_worker)
		proc_answer_to(superuser_arg(owner) ? ROLE_PG_SIGNAL_BACKEND : owner);
}

/* Without room, a job is left to the busy workers, unless somebody waits for it. */
static bool
has_room(void)
{
	return count_others(DUTY_JOB, true) + 1 < MAX_WORKERS;
}

/* This job is blocked, and those of other tables are not to wait for it. */
void
worker_add(void)
{
	if (has_room())
		(void) worker_start(0, DSM_HANDLE_INVALID, NULL);
}

/* Start a worker if there are jobs for one, and none.  It never waits. */
void
jobs_resume(bool warn)
{
	Relation store;
	List *jobs;
	bool due;
	ListCell *cell;

	if (!ActiveSnapshotSet() || IsInParallelMode() || am_job_worker ||
		RecoveryInProgress() || IsBinaryUpgrade ||
		(store = job_store_try_open()) == NULL)
		return;

	/* The last worker may have been unable to disable the event triggers. */
	jobs = jobs_find_all();
	due = jobs == NIL && follow_is_enabled();
	foreach(cell, jobs)
	{
		const Job *job = lfirst(cell);

		due |= job->finding == OBJECT_BUILT || job_is_due(job, jobs);
		if (warn && job->error != NULL && job->finding != OBJECT_FINISHED)
			job_report_failure(WARNING, job);
	}
	table_close(store, AccessShareLock);

	if (due && count_others(DUTY_WORKER, true) == 0)
		owed = !worker_start(0, DSM_HANDLE_INVALID, NULL);
}

/* A database's settings are its owner's, and may not rule a superuser's process. */
static void
override_settings(void)
{
	static const char *const settings[][2] = {
		{"search_path", "pg_catalog, pg_temp"},
		{"role", "none"},
		{"lock_timeout", "0"},
		{"exit_on_error", "off"},
		{"default_transaction_isolation", "read committed"},
		{"default_transaction_read_only", "off"},
		{"dbcoord.pace_ddl", "off"},
		{"dbcoord.online_ddl", "off"},
#if HAVE_TRANSACTION_TIMEOUT
		{"transaction_timeout", "0"},
#endif
	};

	for (int i = 0; i < (int) lengthof(settings); i++)
		SetConfigOption(settings[i][0], settings[i][1], PGC_SUSET,
						PGC_S_OVERRIDE);
}

/* A helper shares its migration's locks for life, so another must do the jobs. */
static bool
hand_over(const Orders *orders)
{
	bool needed;

	StartTransactionCommand();
	needed = job_is_in_transaction(&(Job){.xid = orders->after_xid}) ||
			 follow_is_enabled() || jobs_find_all() != NIL;
	CommitTransactionCommand();
	return !needed || worker_start(orders->after_xid, DSM_HANDLE_INVALID, NULL);
}

static bool
do_jobs(const Orders *orders)
{
	LockRef in_use = {.mode = RowExclusiveLock, .session = true};
	bool done = true;

	duty_set(DUTY_WORKER, true);
	StartTransactionCommand();
	if (job_is_in_transaction(&(Job){.xid = orders->after_xid}))
		XactLockTableWait((TransactionId) orders->after_xid, NULL, NULL,
						  XLTW_None);

	/*
	 * DROP DATABASE then queues for us, so that we can see it and leave.  If it
	 * has the lock already, it is waiting for us to be gone.
	 */
	SET_LOCKTAG_OBJECT(in_use.tag, InvalidOid, DatabaseRelationId, MyDatabaseId,
					   0);
	if (!lockmgr_try(&in_use))
		return false;

	/* As in a portal, the procedure's memory must outlast its transactions. */
	PortalContext = TopMemoryContext;
	SPI_connect_ext(SPI_OPT_NONATOMIC);
	if (count_others(DUTY_JOB, false) < MAX_BUSY_WORKERS &&
		(orders->after_xid == 0 || has_room()))
		done = jobs_run(NULL, NO_DEADLINE);
	SPI_finish();

	/* An abort would release it, but a commit and a clean exit do not. */
	UnlockSharedObjectForSession(DatabaseRelationId, MyDatabaseId, 0,
								 RowExclusiveLock);
	CommitTransactionCommand();
	return done;
}

/* The database may be gone, and the postmaster would try again for ever. */
static void
stay_away_unless_connected(int code, Datum arg)
{
	if (code != 0 && !connected)
		proc_exit(0);
}

void
dbcoord_lane_main(Datum database)
{
	Orders orders;
	bool helps;
	volatile bool done = false;

	memcpy(&orders, MyBgworkerEntry->bgw_extra, sizeof(Orders));
	am_job_worker = true;
	on_proc_exit(stay_away_unless_connected, 0);
	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();

	helps = helper_attach(orders.mailbox);
	BackgroundWorkerInitializeConnectionByOid(DatumGetObjectId(database),
											  InvalidOid,
											  BGWORKER_BYPASS_ALLOWCONN);
	connected = true;
	proc_answer_to(orders.role);
	override_settings();
	pgstat_report_appname(WORKER_TYPE);
	pgstat_report_activity(STATE_RUNNING, "CALL coord_ddl_finish()");
	SetCurrentStatementStartTimestamp();

	PG_TRY();
	{
		if (helps)
			helper_serve();
		shmem_attach();
		done = helps ? hand_over(&orders) : do_jobs(&orders);
	}
	PG_CATCH();
	{
		/* An error that is no job's own would only come again. */
		done = geterrcode() != ERRCODE_QUERY_CANCELED;
		HOLD_INTERRUPTS();
		EmitErrorReport();
	}
	PG_END_TRY();
	proc_exit(done ? 0 : 1);
}
