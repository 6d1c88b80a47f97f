/*
 * semaphore.c
 *	  Permits for a transaction or a session.  Leased ones are in lease.c.
 *
 * A permit is an exclusive lock of its own (see permit_tag) within the lock of
 * its name.  So the server alone keeps the count, and frees a permit however its
 * holder ends.
 *
 * The server cannot queue one process for any of several locks.  Waiters sleep in
 * a line instead, which the end of each permit's hold wakes.  They keep their
 * intent meanwhile: a caller of coord_lock on the name waits for them, and in the
 * server's queue keeps later ones out.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/args.h"
#include "base/compat.h"
#include "core/form.h"
#include "core/report.h"
#include "semaphore/deadlock.h"
#include "server/timeouts.h"
#include "server/transaction.h"
#include "state/vacancy.h"

/*
 * The end of a prepared transaction or of a tentative promise wakes nobody, so
 * whoever waits for one sleeps briefly.  Nor does a holder that has no shared
 * memory, or took the key with a stock function.  A head finds those permits
 * when it next looks for a deadlock.
 */
#define SHORT_SLEEP (20 * MSEC)
#define LONG_SLEEP (10000 * MSEC)

/* For the places of "session" and "within", see form.h. */
enum
{
	ARG_SCOPE,
	ARG_ID,
	ARG_PERMITS,
	ARG_TIMEOUT
};

/* A request for a permit.  call.range is the number of permits. */
typedef struct PermitCall
{
	Call call; /* must be first */
	Request
		requests[MAX_WITHIN + 2]; /* then the name's intent, and the permit */
	LockName name;
	LOCKTAG semaphore;
	Instant next_check; /* for a deadlock; 0 before the first wait */
} PermitCall;

static Request *
permit_request(PermitCall *permit)
{
	return &permit->requests[permit->call.nrequests - 1];
}

/* The server would grant a connection its own permit again. */
static bool
take_number(PermitCall *permit, int number)
{
	Request *request = permit_request(permit);

	request->tag = permit_tag(permit->semaphore, number);
	return !lock_held_by_me(&request->tag, MODE_EXCLUSIVE) &&
		   call_take_next(&permit->call);
}

static bool
take_any_above(PermitCall *permit, int promised)
{
	const Call *call = &permit->call;
	int number = promised;

	while ((number = vacancy_claim(call->line, number, call->range)) != 0)
	{
		if (take_number(permit, number))
			return true;
	}
	for (number = promised + 1; number <= call->range; number++)
	{
		if (take_number(permit, number))
			return true;
	}
	return false;
}

static void
check_for_deadlock(PermitCall *permit)
{
	bool first = permit->next_check == 0;

	if (time_until(permit->next_check) > 0)
		return;
	permit->next_check =
		deadline_after(Max(timeouts_deadlock_check(), SHORT_SLEEP));
	if (!first && deadlock_chooses_me())
		ereport(
			ERROR, errcode(ERRCODE_T_R_DEADLOCK_DETECTED),
			errmsg("deadlock detected"),
			errdetail(
				"Every holder of a permit of %s is waiting, and none can go on. The semaphore is %s.",
				name_quoted(&permit->name),
				describe_obstacle(&permit->call.contention)),
			errhint("Take permits before other locks, and one at a time."));
}

/* The heads of the line look out for deadlocks on behalf of all. */
static void
await_permit(PermitCall *permit, bool is_head, bool briefly)
{
	Call *call = &permit->call;
	Obstacle *obstacle = &call->obstacle;

	call_blocked(call, &permit->name,
				 (LockRef){permit->semaphore, MODE_EXCLUSIVE, call->session});
	obstacle->queue = false;
	obstacle->permits = call->range;
	if (call->timeout == 0)
		return;

	check_for_deadlock(permit);
	if (briefly)
		obstacle->patience = SHORT_SLEEP;
	else if (is_head)
		obstacle->patience =
			Min(LONG_SLEEP, Max(time_until(permit->next_check), MSEC));
	else
		obstacle->patience = LONG_SLEEP;
}

static bool
attempt_permit(Call *call)
{
	PermitCall *permit = (PermitCall *) call;
	bool tentatively;
	int promised;
	bool is_head;
	bool briefly;

	while (call->ngranted < call->nrequests - 1)
	{
		if (!call_take_next(call))
		{
			call->obstacle.tentative = true;
			return false;
		}
	}

	promised = line_promised(call->line, &tentatively);
	is_head = promised < call->range;

	/*
	 * Look first, or a prepared transaction could end unseen after our try.  A
	 * call's first attempt need not: on joining the line it makes another.
	 */
	briefly = tentatively ||
			  (is_head && call->contended &&
			   lockmgr_permit_is_prepared(&permit->semaphore, call->range));
	if (take_any_above(permit, promised))
		return true;
	await_permit(permit, is_head, briefly);
	return false;
}

static void
add_requests(PermitCall *permit, FunctionCallInfo fcinfo, Form form)
{
	Call *call = &permit->call;
	LOCKTAG tag = tag_from_key(name_key(&permit->name));
	Request *request;

	form_add_within(call, fcinfo, form, MODE_INTENT_EXCLUSIVE);
	for (int i = 0; i < call->nrequests; i++)
	{
		if (tag_equal(&call->requests[i].tag, &tag))
			refuse_within_itself(&permit->name);
	}
	call_add(call, &permit->name, tag, MODE_INTENT_EXCLUSIVE)->implied = true;

	permit->semaphore = permit_tag(tag, 0);
	request = call_add(call, &permit->name, permit->semaphore, MODE_EXCLUSIVE);
	request->is_permit = true;
	request->line = call->line = line_for(&permit->semaphore);
}

static void
refuse_permit(PermitCall *permit, Outcome outcome)
{
	const Call *call = &permit->call;
	char *name = name_quoted(&permit->name);
	Refusal words = {"take", psprintf("a permit of %s", name), call->timeout};

	if (call->obstacle.permits > 0)
		words.obstacle = psprintf("The semaphore, of %d permit%s,", call->range,
								  call->range == 1 ? "" : "s");
	report_refusal(&call->contention, outcome, words);
}

/* Returns the permit's number, or 0. */
static int
acquire(FunctionCallInfo fcinfo, Form form)
{
	PermitCall permit;
	Call *call = &permit.call;
	Outcome outcome;

	permit.name.scope = arg_scope(fcinfo, ARG_SCOPE);
	permit.name.id = arg_id(fcinfo, ARG_ID);
	permit.next_check = 0;
	form_begin(call, fcinfo, form, "a permit", permit.name.scope,
			   permit.requests, ARG_TIMEOUT);
	call->range = arg_permits(fcinfo, ARG_PERMITS);
	add_requests(&permit, fcinfo, form);

	outcome = form_run(call, fcinfo, form, attempt_permit);
	if (outcome == OUTCOME_GRANTED)
		return permit_number(&permit_request(&permit)->tag);
	if (form != FORM_TRY)
		refuse_permit(&permit, outcome);
	return 0;
}

PG_FUNCTION_INFO_V1(dbcoord_semaphore_acquire);
Datum
dbcoord_semaphore_acquire(PG_FUNCTION_ARGS)
{
	PG_RETURN_INT32(acquire(fcinfo, FORM_FUNCTION));
}

PG_FUNCTION_INFO_V1(dbcoord_try_semaphore_acquire);
Datum
dbcoord_try_semaphore_acquire(PG_FUNCTION_ARGS)
{
	int number = acquire(fcinfo, FORM_TRY);

	if (number == 0)
		PG_RETURN_NULL();
	PG_RETURN_INT32(number);
}

PG_FUNCTION_INFO_V1(dbcoord_permit_acquire);
Datum
dbcoord_permit_acquire(PG_FUNCTION_ARGS)
{
	procedure_begin(
		fcinfo, "coord_permit_acquire",
		"Call it with autocommit on, or use SELECT coord_semaphore_acquire().");
	acquire(fcinfo, FORM_PROCEDURE);
	procedure_end();
	PG_RETURN_VOID();
}

/* Read the two arguments of the remaining functions. */
static Line
arg_semaphore(FunctionCallInfo fcinfo, LockName *name)
{
	LOCKTAG semaphore;

	name->scope = arg_scope(fcinfo, ARG_SCOPE);
	name->id = arg_id(fcinfo, ARG_ID);
	refuse_reserved_scope(name->scope);
	semaphore = permit_tag(tag_from_key(name_key(name)), 0);
	return line_for(&semaphore);
}

PG_FUNCTION_INFO_V1(dbcoord_semaphore_release);
Datum
dbcoord_semaphore_release(PG_FUNCTION_ARGS)
{
	LockName name;
	Line line = arg_semaphore(fcinfo, &name);
	Hold *hold;

	holds_reconcile();
	hold = holds_newest_permit(line, true);
	if (hold != NULL)
	{
		holds_release(hold);
		PG_RETURN_BOOL(true);
	}

	if (holds_newest_permit(line, false) != NULL)
		ereport(
			WARNING, errcode(ERRCODE_WARNING),
			errmsg(
				"no permit of %s was released: this connection holds one until its transaction ends",
				name_quoted(&name)));
	else
		ereport(
			WARNING, errcode(ERRCODE_WARNING),
			errmsg("no permit of %s was released: this connection holds none",
				   name_quoted(&name)),
			errhint(
				"A session permit must be released on the connection that took it. A pooler may have changed the connection."));
	PG_RETURN_BOOL(false);
}

PG_FUNCTION_INFO_V1(dbcoord_semaphore_held);
Datum
dbcoord_semaphore_held(PG_FUNCTION_ARGS)
{
	LockName name;
	Line line = arg_semaphore(fcinfo, &name);

	holds_reconcile();
	PG_RETURN_BOOL(holds_newest_permit(line, true) != NULL ||
				   holds_newest_permit(line, false) != NULL);
}
