/*
 * migration.c
 *	  What becomes of each statement under pacing.
 *
 * All are watched, and looked over for a hazard afterwards.  Some are paced, and
 * some of those go online.  What such a statement or a job runs on the way is part
 * of it.
 */
#include "postgres.h"

#include <limits.h>

#include "access/xact.h"
#include "commands/event_trigger.h"
#include "common/hashfn.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "parser/parsetree.h"
#include "tcop/tcopprot.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/snapmgr.h"

#include "base/args.h"
#include "base/compat.h"
#include "ddl/concurrent.h"
#include "ddl/hazard.h"
#include "ddl/migration.h"
#include "ddl/online.h"
#include "ddl/retire.h"
#include "ddl/settle.h"
#include "job/follow.h"
#include "pace/attempt.h"
#include "pace/pace.h"
#include "pace/slow.h"
#include "pace/watch.h"
#include "plan/advice.h"
#include "server/timeouts.h"
#include "state/config.h"

#define DEFAULT_DDL_TIMEOUT (3000 * MSEC)

/* A utility statement or a query, as the watch runs it. */
typedef struct Running
{
	Subject subject;
	void (*run)(const void *arg); /* of a query */
	const void *arg;
	const char *why; /* it is not online, if that is known */
} Running;

static bool
is_part_of_another(void)
{
	return pace_is_running() || slow_work_is_running();
}

static const char *
advise(void *arg)
{
	Running *running = arg;

	return advice_hint(advice_for(&running->subject, running->why, true));
}

/* Returns whether the statement was online. */
static bool
run_paced(const UtilityCall *call, const Statement *statement, const char **why)
{
	bool undoable = attempt_can_be_undone(statement_can_be_blocked(statement));
	OnlineResult result;

	leftover_clear_for_index(call);
	if (retire_run(call, undoable))
		return true;
	if ((result = online_run(call, undoable, why)) == NOT_RUN)
		pace_run(utility_run_copy, unconstify(UtilityCall *, call), undoable,
				 timeouts_lock());
	return result == RAN_ONLINE;
}

static void
run_utility(void *arg)
{
	Running *running = arg;
	const UtilityCall *call = running->arg;
	Node *node = call->statement->utilityStmt;
	Statement statement =
		statement_classify(node, call->context == PROCESS_UTILITY_TOPLEVEL &&
									 !IsTransactionBlock());
	bool online = false;
	List *baselines;

	if (statement.tables != NIL)
		watch_suspect(linitial_node(RangeVar, statement.tables)->relname,
					  InvalidOid);
	if (statement.treatment == TREAT_UNWATCHED)
		watch_pause();

	if (pacing_is_on() &&
		(statement.treatment == TREAT_PACED || IsA(node, CommentStmt)))
		settle_missing_indexes(node, &statement);
	settle_statement(node, &statement);

	advice_prepare(&running->subject);
	baselines = hazard_before_statement(node, statement);
	if (pacing_is_on() && statement.treatment == TREAT_PACED)
		online = run_paced(call, &statement, &running->why);
	else if (pacing_is_on() && statement.treatment == TREAT_CONCURRENT)
		concurrent_run(call);
	else
		utility_run(call);
	settle_recheck(node, &statement);
	if (!online)
		hazard_after_statement(baselines, &running->subject, running->why);
}

static uint64
hash_text(const char *source, const PlannedStmt *statement)
{
	const char *text =
		source != NULL ? source + Max(statement->stmt_location, 0) : "";

	return hash_bytes_extended((const unsigned char *) text,
							   statement->stmt_len > 0 ? statement->stmt_len
													   : (int) strlen(text),
							   0);
}

/* This and the next are for when watch_is_on. */
void
migration_utility(const UtilityCall *call)
{
	Running running = {{call->statement, call->query, call->params,
						config_check == CHECK_STOCK},
					   NULL,
					   call};

	if (is_part_of_another() || call->context == PROCESS_UTILITY_SUBCOMMAND)
		utility_run(call);
	else
		watch_statement(
			&(Watched){run_utility, advise, &running,
					   hash_text(call->query, call->statement),
					   !IsA(call->statement->utilityStmt, VariableSetStmt)});
}

static void
run_query(void *arg)
{
	((Running *) arg)->run(((Running *) arg)->arg);
}

void
migration_query(void (*run)(const void *arg), const void *arg,
				const QueryDesc *query)
{
	const PlannedStmt *plan = query->plannedstmt;
	Running running = {{plan, query->sourceText, query->params,
						config_check == CHECK_STOCK},
					   run,
					   arg};
	int target = first_result_relation(plan);

	if (is_part_of_another())
	{
		run(arg);
		hazard_after_query(query, NULL);
		return;
	}

	if (target > 0)
		watch_suspect(NULL, rt_fetch(target, plan->rtable)->relid);
	advice_prepare(&running.subject);
	watch_statement(&(Watched){run_query, advise, &running,
							   query->already_executed
								   ? 0
								   : hash_text(query->sourceText, plan),
							   target > 0});
	hazard_after_query(query, &running.subject);
}

/* For when this connection may have jobs. */
void
migration_plan(Query *query)
{
	if (!is_part_of_another())
		settle_query(query);
}

/* This serves connections that are not watched, and may lack our hooks. */
PG_FUNCTION_INFO_V1(dbcoord_ddl_jobs_follow);
Datum
dbcoord_ddl_jobs_follow(PG_FUNCTION_ARGS)
{
	const EventTriggerData *data = (EventTriggerData *) fcinfo->context;
	Statement statement;
	bool at_end;

	if (!CALLED_AS_EVENT_TRIGGER(fcinfo))
		ereport(
			ERROR, errcode(ERRCODE_E_R_I_E_EVENT_TRIGGER_PROTOCOL_VIOLATED),
			errmsg("coord_ddl_jobs_follow must be called as an event trigger"));
	/* pg_upgrade has yet to bring the rows. */
	if (IsBinaryUpgrade || slow_work_is_running())
		PG_RETURN_NULL();

	/* A concurrent statement ends in a transaction that has no snapshot yet. */
	config_require();
	at_end = strcmp(data->event, "ddl_command_end") == 0;
	PushActiveSnapshot(GetTransactionSnapshot());
	statement = statement_classify(data->parsetree, false);
	if (at_end)
	{
		if (data->tag != CMDTAG_CREATE_INDEX)
			jobs_follow(true, IsA(data->parsetree, RenameStmt) ||
								  statement.tables == NIL);
		if (data->tag == CMDTAG_DROP_INDEX)
			settle_dropped_indexes(&statement);
	}
	else if (statement.treatment !=
			 TREAT_CONCURRENT) /* which allows no write */
	{
		jobs_follow(false, false);
		retire_now();
		settle_statement(data->parsetree, &statement);
	}
	PopActiveSnapshot();
	if (at_end)
		settle_recheck(data->parsetree, &statement);
	PG_RETURN_NULL();
}

/* A statement that is not paced ends by the server's lock_timeout. */
static void
execute_with_reason(const char *statement)
{
	MemoryContext context = CurrentMemoryContext;

	PG_TRY();
	{
		int result = SPI_execute(statement, false, 0);

		if (result < 0)
			ereport(
				ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg(
					"coord_ddl cannot run a statement that controls transactions or copies to a client"));
	}
	PG_CATCH();
	{
		ErrorData *error;

		if (geterrcode() != ERRCODE_LOCK_NOT_AVAILABLE)
			PG_RE_THROW();
		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
		if (error->constraint_name == NULL)
			error->constraint_name = "coord_ddl_timeout";
		ReThrowError(error);
	}
	PG_END_TRY();
}

PG_FUNCTION_INFO_V1(dbcoord_ddl);
Datum
dbcoord_ddl(PG_FUNCTION_ARGS)
{
	Duration timeout = arg_timeout(fcinfo, 1, DEFAULT_DDL_TIMEOUT);
	double ms = ceil(duration_to_ms(Max(timeout, 1)));
	char *statement;
	int level;

	arg_require(fcinfo, 0, "statement");
	statement = text_to_cstring(PG_GETARG_TEXT_PP(0));
	if (list_length(pg_parse_query(statement)) != 1)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("coord_ddl takes exactly one statement"));
	config_require();

	level = NewGUCNestLevel();
	setting_override("dbcoord.pace_ddl", "on");
	setting_override("lock_timeout",
					 psprintf("%d", ms > INT_MAX ? 0 : (int) ms));
	SPI_connect();
	execute_with_reason(statement);
	SPI_finish();
	AtEOXact_GUC(true, level);
	PG_RETURN_BOOL(true);
}
