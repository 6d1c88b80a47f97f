/*
 * call.c
 *	  The one path by which every lock is taken, and the one loop that waits.
 *
 * A call is a series of attempts that never wait.  An attempt takes locks that
 * are free, does its work, or notes the obstacle that stopped it.  Between two
 * attempts the call waits for that one obstacle, under one deadline for all:
 * either in the server's queue, or asleep until it is woken.
 *
 * A lock that was had from a queue is kept through the next attempt, which can
 * then take it again at once.  Two waiters could otherwise go on taking it from
 * each other.
 *
 * However often it waits, a call has one Contention.  A call that gets all at its
 * first attempt has none, and pays for nothing here but its locks.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "core/call.h"
#include "core/protect.h"
#include "server/queue.h"
#include "state/config.h"

/* Refuse where a lock would not mean what it promises. */
void
check_can_lock(const char *what)
{
	/* Advisory locks are not replicated. */
	if (RecoveryInProgress())
		ereport(ERROR, errcode(ERRCODE_READ_ONLY_SQL_TRANSACTION),
				errmsg("cannot take %s on a standby", what),
				errdetail("It would exclude nobody on the primary."),
				errhint("Connect to the primary."));

	/* A worker's lock would end with the worker. */
	if (IsInParallelMode())
		ereport(ERROR, errcode(ERRCODE_INVALID_TRANSACTION_STATE),
				errmsg("cannot take %s during a parallel operation", what),
				errhint("Mark the calling function PARALLEL UNSAFE."));

	config_require();
}

/* Begin a call with no requests, and room for them. */
void
call_init(Call *call, WaiterKind kind, Utf8 scope, Request *requests,
		  bool session, Duration timeout)
{
	call->kind = kind;
	call->scope = scope;
	call->session = session;
	call->timeout = timeout;
	call->requests = requests;
	call->nrequests = 0;
	call->policy = no_policy;
	call->line = NO_LINE;
	call->range = 1;
	call->owner = NULL;
	call->restarts = false;
	call->guards_reads = false;
	call->before_wait = NULL;
}

Request *
call_add(Call *call, const LockName *name, LOCKTAG tag, LOCKMODE mode)
{
	Request *request = &call->requests[call->nrequests++];

	*request = (Request){.tag = tag, .mode = mode, .name = *name};
	return request;
}

/* Note a lock to queue for.  The attempt may then change how it is waited for. */
void
call_blocked(Call *call, const LockName *name, LockRef lock)
{
	call->obstacle = (Obstacle){lock, *name, true, FOREVER};
}

/* Take the first lock that is not yet granted, or note it as the obstacle. */
bool
call_take_next(Call *call)
{
	Request *request = &call->requests[call->ngranted];

	holds_open(request, call->session);
	if (unlikely(!try_for_lock(&request->hold->lock)))
	{
		call_blocked(call, &request->name, request->hold->lock);
		holds_abandon(request, 1, 0);
		request->hold = NULL;
		return false;
	}
	holds_granted(request->hold, call->now);
	call->ngranted++;

	/* A cancel that raced the grant must find the call still undoable. */
	CHECK_FOR_INTERRUPTS();
	return true;
}

/* The attempt of a call that only takes locks. */
bool
call_take_all(Call *call)
{
	while (call->ngranted < call->nrequests)
	{
		if (!call_take_next(call))
			return false;
	}
	return true;
}

/* Release what the call has taken, and forget its requests. */
void
call_give_back(Call *call)
{
	holds_abandon(call->requests, call->nrequests, call->ngranted);
	call->nrequests = call->ngranted = 0;
}

/* Begin the Contention and start the clock, if that has not been done. */
void
call_contend(Call *call)
{
	if (call->contended)
		return;
	contention_begin(&call->contention, call->kind, call->scope, call->now);
	call->deadline = deadline_after(call->timeout);
	call->contended = true;
}

/* Take time that an attempt spent working out of the wait and its limit. */
void
call_exclude(Call *call, Duration worked)
{
	contention_exclude(&call->contention, worked);
	if (call->deadline != NO_DEADLINE)
		call->deadline += worked;
}

static void
name_the_lock(void *name)
{
	errcontext("while waiting for lock %s", (const char *) name);
}

/* The error of a deadlock or a cancel would show only a key, so add the name. */
static bool
wait_in_queue(Call *call, char *name, Duration patience)
{
	const Obstacle *obstacle = &call->obstacle;
	ErrorContextCallback callback = {error_context_stack, name_the_lock, name};
	Request *request = &call->awaited;
	volatile bool granted = false;

	*request = (Request){obstacle->lock.tag, obstacle->lock.mode,
						 .name = obstacle->name};
	PG_TRY();
	{
		holds_open(request, call->session);
		error_context_stack = &callback;
		granted = wait_for_lock(&request->hold->lock, patience);
	}
	PG_FINALLY();
	{
		if (granted)
			holds_granted(request->hold, GetCurrentTimestamp());
		else
		{
			holds_abandon(request, 1, 0);
			request->hold = NULL;
		}
	}
	PG_END_TRY();
	return granted;
}

static void
release_awaited(Call *call)
{
	if (likely(call->awaited.hold == NULL))
		return;
	holds_abandon(&call->awaited, 1, 1);
	call->awaited.hold = NULL;
}

/* OUTCOME_GRANTED means that it is time for another attempt. */
static Outcome
wait_for_obstacle(Call *call)
{
	const Obstacle *obstacle = &call->obstacle;
	Waiter *waiter = &call->contention.waiter;
	Outcome outcome;
	Duration patience;
	char *name;

	call_contend(call);
	contention_blocked(&call->contention, &obstacle->lock, &obstacle->name);
	waiter->permits = obstacle->permits;
	if (call->timeout == 0)
		return OUTCOME_BUSY;

	waiter->line = call->line;
	waiter->range = call->range;
	waiter->tentative = obstacle->tentative;
	if (!contention_wait(&call->contention,
						 policy_for(obstacle->name.scope).max_waiters))
		return OUTCOME_REJECTED;

	/* This can read the catalogs, and before_wait may drop their snapshot. */
	name = name_quoted(&obstacle->name);
	outcome =
		call->before_wait != NULL ? call->before_wait(call) : OUTCOME_GRANTED;
	if (outcome != OUTCOME_GRANTED)
		return outcome;

	patience = time_until(call->deadline);
	if (patience == 0)
		return OUTCOME_TIMEOUT;
	patience = Min(patience, obstacle->patience);

	if (!obstacle->queue)
		waiters_sleep(patience);
	else if (!wait_in_queue(call, name, patience) &&
			 time_until(call->deadline) == 0)
		return OUTCOME_TIMEOUT;
	return OUTCOME_GRANTED;
}

static inline bool
attempt_once(Call *call, AttemptFunction attempt)
{
	call->now = GetCurrentTimestamp();
	call->obstacle.lock.mode = NoLock;
	if (unlikely(!attempt(call)))
		return false;

	if (call->guards_reads)
		protect_check_snapshot(call);
	if (call->ngranted > 0)
		holds_keep(call->requests, call->ngranted, &call->policy, call->now);
	for (int i = 0; i < call->ngranted; i++)
	{
		if (!call->requests[i].implied)
			stats_count_acquired(call->requests[i].name.scope);
	}
	return true;
}

/* There can be any number of attempts, so they share a memory context. */
static pg_noinline Outcome
attempt_until_deadline(Call *call, AttemptFunction attempt)
{
	MemoryContext scratch =
		AllocSetContextCreate(CurrentMemoryContext, "dbcoord call",
							  ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	Outcome outcome = OUTCOME_GRANTED;

	do
	{
		if (call->restarts)
			call_give_back(call);
		release_awaited(call);
		CHECK_FOR_INTERRUPTS();

		if (call->obstacle.lock.mode != NoLock)
			outcome = wait_for_obstacle(call);
		MemoryContextReset(scratch);
	} while (outcome == OUTCOME_GRANTED && !attempt_once(call, attempt));

	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
	return outcome;
}

/*
 * Unless the result is OUTCOME_GRANTED, and also after an error, nothing more is
 * held than before.  Its requests and Contention tell what was in the way.
 */
Outcome
call_run(Call *call, AttemptFunction attempt)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	Outcome outcome;

	shmem_attach_if_possible();
	holds_reconcile();
	call->ngranted = 0;
	call->awaited.hold = NULL;
	call->contended = false;

	/* A call with no owner may commit as it waits, which changes the owners. */
	if (call->owner != NULL)
		CurrentResourceOwner = call->owner;

	PG_TRY();
	{
		outcome = attempt_once(call, attempt)
					  ? OUTCOME_GRANTED
					  : attempt_until_deadline(call, attempt);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		if (call->owner != NULL)
			CurrentResourceOwner = call->owner;
		holds_abandon(call->requests, call->nrequests, call->ngranted);
		release_awaited(call);
		if (call->contended)
			contention_catch(&call->contention);
		PG_RE_THROW();
	}
	PG_END_TRY();

	if (outcome != OUTCOME_GRANTED)
		holds_abandon(call->requests, call->nrequests, call->ngranted);
	release_awaited(call);
	if (call->owner != NULL)
		CurrentResourceOwner = owner;
	if (call->contended)
		contention_end(&call->contention, outcome);
	return outcome;
}
