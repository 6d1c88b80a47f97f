/*
 * online.c
 *	  Carrying out a statement's plan.
 *
 * The statement has a trial, which shows its steps.  If they are all proved or go
 * behind, the trial stands.  If some go ahead, it is rolled back, they are done,
 * and a second trial takes their results.  In any other case, and after any error
 * of its own, the trial is rolled back and the caller runs the plain statement.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "tcop/pquery.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "core/report.h"
#include "ddl/ahead.h"
#include "ddl/online.h"
#include "ddl/trial.h"
#include "job/helper.h"
#include "job/job.h"
#include "job/worker.h"
#include "pace/pace.h"
#include "plan/traits.h"
#include "server/timeouts.h"
#include "server/verify.h"
#include "state/config.h"

/* How often a statement begins again because others have changed its tables. */
#define MAX_ROUNDS 4

#define WHY_NO_WORKER "no slot of max_worker_processes is free"

typedef enum Verdict
{
	VERDICT_PLAIN,
	VERDICT_AHEAD, /* "undone" comes first */
	VERDICT_AGAIN, /* with a new plan, and nothing done ahead */
	VERDICT_DONE
} Verdict;

typedef struct Online
{
	Trial trial;
	List *aheads;
	List *undone; /* the Steps that go ahead, and have no Ahead */
	Duration patience;
	Verdict verdict;
	bool is_committed; /* an error is now the statement's own */
	const char *why;   /* it is plain */
} Online;

/*
 * How many relations a transaction blocks only because they are too small for
 * online DDL.  That is for the early warning, which speaks of big ones.
 */
static int excused;
static uint32 excused_in;

int
online_excused(void)
{
	return excused_in == transaction_number() ? excused : 0;
}

void
online_excuse_since(int blocked_before)
{
	excused = online_excused() - blocked_before +
			  list_length(relations_locked(WRITE_BLOCKING_MODES));
	excused_in = transaction_number();
}

/* Take the step's work out of the list.  It is usually the first. */
static const Ahead *
take_ahead(List **aheads, const Step *step)
{
	ListCell *cell;

	foreach(cell, *aheads)
	{
		const Ahead *ahead = lfirst(cell);

		if (ahead->step->kind == step->kind &&
			ahead->step->table == step->table &&
			strcmp(ahead->step->signature, step->signature) == 0 &&
			ahead_is_intact(ahead))
		{
			*aheads = list_delete_cell(*aheads, cell);
			return ahead;
		}
	}
	return NULL;
}

static void
queue_index(Oid table, Oid index)
{
	Job *job = job_new(&index_job, table, index);

	job->background = config_ddl_background;
	job_queue(job);
	job_pin_index(index, DEPENDENCY_NORMAL);
	if (!get_rel_relispartition(index))
		ereport(
			NOTICE,
			errmsg("%s will be built after the commit", job_quoted(job)),
			errhint(
				"Until coord_ddl_jobs no longer lists it, a dump of the schema alone lacks it."));
}

/* "matched" has an Ahead or NULL for each step. */
static void
carry_out(const Trial *trial, List *matched)
{
	ListCell *cell;
	ListCell *ahead;

	forboth(cell, trial->plan.steps, ahead, matched)
	{
		const Step *step = lfirst(cell);

		if (step->way == WAY_AHEAD)
			ahead_apply(lfirst(ahead), step);
		else if (step->way == WAY_BEHIND)
			queue_index(step->table, step->object);
	}

	foreach(cell, trial->made.indexes != NIL ? trial->parents : NIL)
	{
		Oid index = lfirst_oid(cell);

		if (get_rel_relispartition(index))
			continue;
		index_validate_parents(index);
		if (!get_index_isvalid(index) && plan_find(&trial->plan, WAY_BEHIND))
			queue_index(trial->plan.table, index);
	}
}

/* Find each step's work.  Returns whether the trial can stand. */
static bool
judge(Online *online, List **matched)
{
	const DdlPlan *plan = &online->trial.plan;
	const Step *stuck = plan_find(plan, WAY_ON_THE_SPOT);
	List *spare = list_copy(online->aheads);
	ListCell *cell;

	if (stuck != NULL || (plan_find(plan, WAY_BEHIND) && !worker_engage()))
	{
		online->why = stuck != NULL ? stuck->why : WHY_NO_WORKER;
		return false;
	}

	online->undone = NIL;
	foreach(cell, plan->steps)
	{
		Step *step = lfirst(cell);
		const Ahead *ahead =
			step->way == WAY_AHEAD ? take_ahead(&spare, step) : NULL;

		if (step->kind == STEP_INDEX &&
			(index_state(step->object) != INDEX_UNREADY ||
			 (ahead != NULL &&
			  !indexes_compute_the_same(ahead->index, step->object))))
			return false;
		if (step->kind == STEP_FOREIGN_KEY && step->way == WAY_PROVED)
			verify_foreign_key(step->foreign_key, true);
		if (step->way == WAY_AHEAD && ahead == NULL)
			online->undone = lappend(online->undone, step);
		*matched = lappend(*matched, unconstify(Ahead *, ahead));
	}
	online->verdict = spare != NIL			  ? VERDICT_AGAIN
					  : online->undone != NIL ? VERDICT_AHEAD
											  : VERDICT_DONE;
	return online->verdict == VERDICT_DONE;
}

/* Paced work. */
static bool
hold_trial(void *arg)
{
	Online *online = arg;
	Trial *trial = &online->trial;
	MemoryContext context;
	List *matched = NIL;
	int level = NewGUCNestLevel();
	bool stands;
	ListCell *cell;

	/* A partitioned index would adopt the temporary ones as they are. */
	online->verdict = VERDICT_PLAIN;
	foreach(cell,
			trial->plan.only_indexes && list_length(trial->plan.tables) > 1
				? online->aheads
				: NIL)
	{
		if (ahead_is_intact(lfirst(cell)))
			index_set_state(((Ahead *) lfirst(cell))->index, INDEX_DEAD);
	}

	/* The client has had the statement's notices from the first trial. */
	if (online->aheads != NIL && client_min_messages < WARNING)
		setting_override("client_min_messages", "warning");
	stands = trial_run(trial);
	AtEOXact_GUC(true, level);
	if (!stands)
	{
		online->verdict = VERDICT_AGAIN;
		return false;
	}

	context = MemoryContextSwitchTo(trial->context);
	plan_steps(&trial->plan, &trial->made);
	stands = judge(online, &matched);
	MemoryContextSwitchTo(context);

	online->is_committed = stands;
	if (stands)
		carry_out(trial, matched);
	return stands;
}

/* A TransactionWork, whose rollback withdraws all that it has done ahead. */
static bool
work_ahead(void *arg)
{
	Online *online = arg;
	Instant began = instant_now();

	/* Could we plan a query after this statement, for an older snapshot? */
	bool own_snapshot_is_old =
		IsolationUsesXactSnapshot() || !ThereAreNoReadyPortals() ||
		online->trial.call->context != PROCESS_UTILITY_TOPLEVEL;

	online->verdict = VERDICT_PLAIN;
	online->aheads = ahead_begin(online->undone);

	online->is_committed = true;
	online->verdict = VERDICT_AGAIN;
	if (!ahead_do(online->aheads, own_snapshot_is_old))
		return false;

	/* Paced waits cost traffic nothing, and a timeout would waste the work. */
	online->is_committed = false;
	pace_run(hold_trial, online, true,
			 Max(timeouts_lock(), instant_now() - began));
	if (online->verdict == VERDICT_AHEAD)
		online->verdict = VERDICT_AGAIN;
	helper_rest();
	return online->verdict == VERDICT_DONE;
}

/* Leave any error to the plain statement, if that will soon raise its own. */
static void
judge_error(Online *online, ErrorData *error)
{
	if (error == NULL)
		return;
	if (online->is_committed || error_is_interruption(error))
		ReThrowError(error);
	online->verdict = VERDICT_PLAIN;
	elog(DEBUG1, "the statement is not done online: %s", error->message);
}

static void
run_round(Online *online)
{
	MemoryContext context = CurrentMemoryContext;
	ErrorData *volatile error = NULL;

	online->aheads = NIL;
	online->is_committed = false;
	PG_TRY();
	{
		pace_run(hold_trial, online, true, timeouts_lock());
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
	}
	PG_END_TRY();
	judge_error(online, error);

	if (online->verdict != VERDICT_AHEAD)
		return;
	if (helper_start())
		judge_error(online, subtransaction_try(work_ahead, online));
	else
	{
		online->verdict = VERDICT_PLAIN;
		online->why = WHY_NO_WORKER;
	}
}

static bool
run_small(void *trial)
{
	(void) trial_run(trial);
	return true;
}

static bool
plan_small(void *arg)
{
	plan_steps(&((Trial *) arg)->plan, &((Trial *) arg)->made);
	return false;
}

/* The table is small, so only see what would have been done with a big one. */
static OnlineResult
observe(Trial *trial, bool undoable, const char **why)
{
	int blocked = list_length(relations_locked(WRITE_BLOCKING_MODES));
	const Step *stuck;
	ErrorData *error;

	pace_run(run_small, trial, undoable, timeouts_lock());
	error = subtransaction_try(plan_small, trial);
	if (error != NULL && error_is_interruption(error))
		ReThrowError(error);
	if (error != NULL || trial->is_slow)
		return RAN_ON_THE_SPOT;
	if ((stuck = plan_find(&trial->plan, WAY_ON_THE_SPOT)) != NULL)
	{
		*why = stuck->why;
		return RAN_ON_THE_SPOT;
	}
	if (trial->plan.only_indexes)
		online_excuse_since(blocked);
	return RAN_ONLINE;
}

/* For a paced statement.  Sets *why if it has a step that could not be online. */
OnlineResult
online_run(const UtilityCall *call, bool undoable, const char **why)
{
	Online online = {{call, CurrentMemoryContext}};

	for (int round = 0; round < MAX_ROUNDS; round++)
	{
		if (!plan_begin(&online.trial.plan, call->statement->utilityStmt,
						online_excused()))
			return NOT_RUN;
		if (!online.trial.plan.is_big)
			return observe(&online.trial, undoable, why);
		if (!OidIsValid(job_store_oid()))
		{
			*why =
				"this database needs ALTER EXTENSION dbcoord UPDATE, or CREATE EXTENSION";
			return NOT_RUN;
		}

		run_round(&online);
		*why = online.why;
		if (online.verdict != VERDICT_AGAIN)
			return online.verdict == VERDICT_DONE ? RAN_ONLINE : NOT_RUN;
	}

	ereport(
		ERROR, errcode(ERRCODE_LOCK_NOT_AVAILABLE),
		errmsg(
			"could not finish the statement, because others kept locking or changing table \"%s\"",
			get_rel_name(online.trial.plan.table)),
		errhint("Nothing was changed; try again."),
		errreason("coord_ddl_timeout"));
}
