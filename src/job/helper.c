/*
 * helper.c
 *	  A worker that commits what a migration's open transaction cannot.
 *
 * Work ahead is done by the migration itself, with its own role and settings.
 * But writers keep an index current only if it is committed.  So a worker runs
 * errands for the migration, each a small transaction: it lists the work as a
 * job, creates the temporary index, makes it ready, and withdraws it.
 *
 * The helper joins the migration's lock group.  The migration gets any lock that
 * could take long, under pacing, and the helper then passes.  It is started for a
 * transaction, and leaves with it.  It is also the process that coord_ddl_jobs
 * names, so that the table's owner can cancel the work, whoever is migrating.
 *
 * Locking: none.  The migration writes the mailbox while no errand is open, and
 * the helper while one is.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_event_trigger.h"
#include "miscadmin.h"
#include "port/atomics.h"
#include "storage/ipc.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "job/follow.h"
#include "job/helper.h"
#include "job/job.h"
#include "job/worker.h"
#include "server/before.h"
#include "server/build.h"
#include "server/process.h"
#include "server/transaction.h"

#define TEXT_BYTES (128 * 1024)
#define SLOT_PATIENCE (1000 * MSEC)
#define START_PATIENCE (10000 * MSEC)

/* An abort can serve no cancel.  After this long, it leaves the rest to a job. */
#define ABORT_PATIENCE (2000 * MSEC)

typedef enum Errand
{
	ERRAND_NONE,
	ERRAND_GREET,
	ERRAND_LIST,
	ERRAND_CREATE,
	ERRAND_SET_READY,
	ERRAND_WITHDRAW
} Errand;

typedef struct Mailbox
{
	int migration; /* its process number */
	int migration_pid;
	volatile int helper;   /* likewise, or -1 */
	volatile bool closed;  /* one of the two has gone */
	volatile bool working; /* the migration is in a statement that is listed */
	volatile Errand errand;

	Job job; /* whose pointers mean nothing */
	bool of_index;
	bool follow; /* the event triggers are to be enabled */
	Oid object;
	bool ready;
	int count;	  /* of the ids in "text" */
	int sqlstate; /* if not 0, "text" has the error */
	char text[TEXT_BYTES];
} Mailbox;

/* Work ahead that a rollback must withdraw. */
typedef struct Listed
{
	pg_uuid_t id;
	SubTransactionId subtransaction;
} Listed;

static dsm_segment *segment;
static Mailbox *mailbox;
static BackgroundWorkerHandle *worker;
static List *listed; /* the oldest first */

static void
close_mailbox(dsm_segment *detached, Datum arg)
{
	int other = am_job_worker ? mailbox->migration : mailbox->helper;

	if (am_job_worker && mailbox->working && !mailbox->closed)
		proc_cancel(mailbox->migration_pid);
	mailbox->closed = true;
	if (other >= 0)
		proc_wake(other);
	mailbox = NULL;
	segment = NULL;
}

static void
open_mailbox(dsm_segment *attached)
{
	mailbox = dsm_segment_address(attached);
	segment = attached;
	dsm_pin_mapping(segment);
	on_dsm_detach(segment, close_mailbox, 0);
}

/* The migration's side. */

static bool
await_helper(Instant deadline)
{
	pid_t pid;

	while (mailbox->errand != ERRAND_NONE)
	{
		if (mailbox->closed || time_until(deadline) == 0 ||
			GetBackgroundWorkerPid(worker, &pid) == BGWH_STOPPED)
			return false;
		proc_sleep(50 * MSEC);
	}
	pg_memory_barrier();
	return true;
}

static bool
send_errand(Errand errand, Instant deadline)
{
	mailbox->sqlstate = 0;
	pg_memory_barrier();
	mailbox->errand = errand;
	pg_memory_barrier();
	if (mailbox->helper >= 0)
		proc_wake(mailbox->helper);
	return await_helper(deadline);
}

static void
report_loss(void)
{
	ereport(ERROR, errcode(ERRCODE_QUERY_CANCELED),
			errmsg(
				"canceling statement because its background worker has gone"),
			errhint("Nothing was changed; try again."));
}

/* Either string may be NULL.  An earlier errand may have outlasted a cancel. */
static void
run_errand(Errand errand, const Job *job, Oid object, bool ready,
		   const char *first, const char *second)
{
	if (!await_helper(NO_DEADLINE))
		report_loss();
	if (snprintf(mailbox->text, TEXT_BYTES, "%s%c%s", first ? first : "", '\0',
				 second ? second : "") >= TEXT_BYTES)
		ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				errmsg("the definition is too long to be done ahead"));
	if (job != NULL)
	{
		mailbox->job = *job;
		mailbox->of_index = job->kind == &index_ahead_job;
	}
	mailbox->object = object;
	mailbox->ready = ready;
	mailbox->count = 0;

	if (!send_errand(errand, NO_DEADLINE))
		report_loss();
	if (mailbox->sqlstate != 0)
		ereport(ERROR, errcode(mailbox->sqlstate),
				errmsg_internal("%s", mailbox->text));
}

bool
helper_is_started(void)
{
	return mailbox != NULL && worker != NULL;
}

/* False if there can be none.  A parallel query may have the slots for a moment. */
bool
helper_start(void)
{
	uint64 xid = U64FromFullTransactionId(GetTopFullTransactionId());
	Instant deadline = deadline_after(SLOT_PATIENCE);
	MemoryContext context;

	if (helper_is_started() && !mailbox->closed)
		return true;
	if (max_worker_processes == 0)
		return false;

	helper_after_transaction();
	open_mailbox(dsm_create(sizeof(Mailbox), 0));
	memset(mailbox, 0, offsetof(Mailbox, text));
	mailbox->migration = my_proc_number();
	mailbox->migration_pid = MyProcPid;
	mailbox->helper = -1;
	proc_lead_group();

	context = MemoryContextSwitchTo(TopMemoryContext);
	while (!worker_start(xid, dsm_segment_handle(segment), &worker) &&
		   time_until(deadline) > 0)
		proc_sleep(5 * MSEC);
	MemoryContextSwitchTo(context);

	if (worker != NULL &&
		send_errand(ERRAND_GREET, deadline_after(START_PATIENCE)))
		return true;
	helper_after_transaction();
	return false;
}

/* Show work ahead in coord_ddl_jobs.  This comes before its index is made. */
void
helper_list(const Job *job)
{
	MemoryContext context = MemoryContextSwitchTo(TopMemoryContext);
	Listed *entry = palloc(sizeof(Listed));

	*entry = (Listed){job->id, GetCurrentSubTransactionId()};
	listed = lappend(listed, entry);
	MemoryContextSwitchTo(context);

	/* For settle_recheck.  The helper cannot wait for a row of ours. */
	mailbox->follow = get_rel_relispartition(job->relid) &&
					  !catalog_is_changed(EventTriggerRelationId);
	jobs_note_own();
	mailbox->working = true;
	run_errand(ERRAND_LIST, job, InvalidOid, false, job->name, job->definition);
}

/* The caller holds the table's ShareLock.  See index_create_unbuilt. */
Oid
helper_create(const Job *job, const char *definition, Oid tablespace,
			  const char *predicate, bool ready)
{
	run_errand(ERRAND_CREATE, job, tablespace, ready, definition, predicate);
	return mailbox->object;
}

void
helper_set_ready(Oid index)
{
	run_errand(ERRAND_SET_READY, NULL, index, true, NULL, NULL);
}

/* The listed work has taken effect. */
void
helper_rest(void)
{
	mailbox->working = false;
}

/*
 * Withdraw all that was listed since that subtransaction began, before the client
 * hears of the rollback.  Raises no error.
 */
void
helper_withdraw_since(SubTransactionId aborted)
{
	Instant deadline;

	if (likely(listed == NIL) || mailbox == NULL || proc_exit_inprogress)
		return;

	deadline = deadline_after(ABORT_PATIENCE);
	while (listed != NIL &&
		   ((Listed *) llast(listed))->subtransaction >= aborted &&
		   await_helper(deadline))
	{
		pg_uuid_t *ids = (pg_uuid_t *) mailbox->text;

		mailbox->working = false;
		for (mailbox->count = 0;
			 listed != NIL && mailbox->count < TEXT_BYTES / UUID_LEN &&
			 ((Listed *) llast(listed))->subtransaction >= aborted;
			 listed = list_delete_last(listed))
		{
			ids[mailbox->count++] = ((Listed *) llast(listed))->id;
			pfree(llast(listed));
		}
		(void) send_errand(ERRAND_WITHDRAW, deadline);
	}
}

/* Dismiss the helper. */
void
helper_after_transaction(void)
{
	if (likely(segment == NULL) || am_job_worker)
		return;
	dsm_detach(segment);
	list_free_deep(listed);
	listed = NIL;
	if (worker != NULL)
		pfree(worker);
	worker = NULL;
}

/* The helper's side. */

/* False if this worker is no helper, or has been restarted and is one no more. */
bool
helper_attach(dsm_handle handle)
{
	dsm_segment *attached =
		handle != DSM_HANDLE_INVALID ? dsm_attach(handle) : NULL;

	if (attached == NULL)
		return false;
	open_mailbox(attached);
	if (mailbox->closed ||
		!proc_join_group(mailbox->migration, mailbox->migration_pid))
	{
		dsm_detach(segment);
		return false;
	}
	mailbox->helper = my_proc_number();
	pg_memory_barrier();
	return true;
}

static void
list_work(Relation store, const char *name, const char *definition)
{
	const Job *given = &mailbox->job;
	Job *job =
		job_new(mailbox->of_index ? &index_ahead_job : &constraint_ahead_job,
				given->relid, InvalidOid);

	job->id = given->id;
	job->queued_at = given->queued_at;
	job->guard = given->guard;
	job->xid = given->xid;
	job->pid = MyProcPid;
	job->attempts = 1;
	job->name = pstrdup(name);
	job->definition = pstrdup(definition);
	job_insert(store, job);
	if (mailbox->follow)
		follow_enable();
	worker_answer_for(job->relid);
}

static Oid
create_index(const char *definition, const char *predicate)
{
	Oid index = index_create_unbuilt(mailbox->job.relid, definition,
									 job_reserved_name(&mailbox->job),
									 mailbox->object, mailbox->ready);

	if (predicate[0] != '\0')
		index_set_predicate(index, stringToNode(predicate));
	job_pin_index(index, DEPENDENCY_AUTO);
	return index;
}

static void
withdraw_work(Relation store, pg_uuid_t id)
{
	Job *job = job_reread(store, &(Job){id});

	if (job == NULL)
		return;
	job->pid = 0;
	if (job_find(job) == OBJECT_FINISHED)
		job_end(store, job);
	else
	{
		index_withdraw(job->found);
		(void) job_update(store, job, COLUMN_BIT(JOB_PID), true);
	}
}

static bool
do_errand(void *arg)
{
	Relation store = job_store_open(AccessShareLock);
	const char *first = mailbox->text;
	const char *second = first + strnlen(first, TEXT_BYTES - 1) + 1;

	job_store_require();
	if (mailbox->errand == ERRAND_LIST)
		list_work(store, first, second);
	else if (mailbox->errand == ERRAND_CREATE)
		mailbox->object = create_index(first, second);
	else if (mailbox->errand == ERRAND_SET_READY)
		index_set_state(mailbox->object, INDEX_READY);
	for (int i = 0; i < mailbox->count; i++)
		withdraw_work(store, ((pg_uuid_t *) mailbox->text)[i]);
	table_close(store, AccessShareLock);
	return true;
}

/* Until the migration's transaction has ended. */
void
helper_serve(void)
{
	/* Writers wait for some of our commits.  The migration's own comes later. */
	SetConfigOption("synchronous_commit", "off", PGC_SUSET, PGC_S_OVERRIDE);
	SetConfigOption("lock_timeout", "1s", PGC_SUSET, PGC_S_OVERRIDE);

	while (!mailbox->closed)
	{
		ErrorData *error;

		if (mailbox->errand == ERRAND_NONE)
		{
			proc_sleep(1000 * MSEC);
			continue;
		}

		pg_memory_barrier();
		StartTransactionCommand();
		PushActiveSnapshot(GetTransactionSnapshot());
		if ((error = subtransaction_try(do_errand, NULL)) != NULL)
		{
			mailbox->sqlstate = error->sqlerrcode;
			strlcpy(mailbox->text, error->message, TEXT_BYTES);
		}
		PopActiveSnapshot();
		CommitTransactionCommand();

		pg_memory_barrier();
		mailbox->errand = ERRAND_NONE;
		proc_wake(mailbox->migration);
	}
}
