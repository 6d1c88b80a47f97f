/*
 * acquire.c
 *	  The one path by which every lock is taken.
 *
 * A request's steps are taken in order under one deadline, all or none.  Each
 * is tried first, and only a step that must wait pays for more.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "tcop/pquery.h"
#include "utils/resowner.h"

#include "base/config.h"
#include "core/acquire.h"
#include "server/wait.h"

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

/* Begin an empty request, with room for its steps. */
void
request_init(Request *request, Utf8 scope, LockStep *steps, bool session,
			 Duration timeout)
{
	request->scope = scope;
	request->steps = steps;
	request->nsteps = 0;
	request->session = session;
	request->timeout = timeout;
	request->policy = no_policy;
	request->guard_wait = NULL;
}

void
request_add(Request *request, const LockName *name, LOCKTAG tag, LOCKMODE mode,
			bool escort)
{
	request->steps[request->nsteps++] =
		(LockStep){tag, mode, escort, *name, NULL};
}

static pg_noinline Outcome
contend(Request *request, LockStep *step, TimestampTz started)
{
	Episode *episode = &request->episode;
	TimestampTz deadline = deadline_after(started, request->timeout);
	bool guard = request->guard_wait != NULL;

	if (!request->contended)
		episode_begin(episode, guard ? WAITER_GUARD : WAITER_LOCK,
					  request->scope, started);
	request->contended = true;
	episode_blocked(episode, &step->hold->lock, &step->name);

	if (request->timeout == 0)
		return OUTCOME_BUSY;
	if (!episode_wait(episode, policy_for(step->name.scope).max_waiters))
		return OUTCOME_REJECTED;
	if (guard)
		return request->guard_wait(request, &step->hold->lock, deadline);
	return wait_for_named_lock(&step->hold->lock, &step->name, deadline)
			   ? OUTCOME_GRANTED
			   : OUTCOME_TIMEOUT;
}

static Outcome
take_steps(Request *request)
{
	TimestampTz started = GetCurrentTimestamp();
	TimestampTz now = started;

	while (request->ngranted < request->nsteps)
	{
		LockStep *step = &request->steps[request->ngranted];

		holds_open(step, request->session);
		if (!try_for_lock(&step->hold->lock))
		{
			Outcome outcome = contend(request, step, started);

			if (outcome != OUTCOME_GRANTED)
				return outcome;
			now = GetCurrentTimestamp();
		}
		holds_granted(step->hold, now);
		request->ngranted++;

		/* A cancel that raced the grant must find the call still undoable. */
		CHECK_FOR_INTERRUPTS();
	}

	holds_claim(request->steps, request->nsteps, &request->policy, now);
	return OUTCOME_GRANTED;
}

static int
count_claims(const Request *request)
{
	int claims = 0;

	for (int i = 0; i < request->nsteps; i++)
		claims += !request->steps[i].escort;
	return claims;
}

/*
 * A cursor's locks go to the transaction or savepoint that declared it.  As the
 * cursor's own, they would go if it failed later, while what was written under
 * them stayed.  As those of a FETCH's savepoint, they could go while the cursor
 * had yet to return their rows.
 */
static ResourceOwner
owner_for_transaction_lock(void)
{
	if (ActivePortal != NULL && CurrentResourceOwner == ActivePortal->resowner)
		return ResourceOwnerGetParent(CurrentResourceOwner);
	return CurTransactionResourceOwner;
}

/*
 * Take all of a request's locks.  Unless the result is OUTCOME_GRANTED, and
 * also after an error, nothing more is held than before.
 */
Outcome
acquire(Request *request)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	Outcome outcome;

	shmem_attach_if_possible();
	holds_reconcile();
	request->ngranted = 0;
	request->contended = false;

	/* Only a session request can commit as it waits, which changes the owners. */
	if (!request->session)
		CurrentResourceOwner = owner_for_transaction_lock();

	PG_TRY();
	{
		outcome = take_steps(request);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		holds_abandon(request->steps, request->nsteps, request->ngranted);
		if (request->contended)
			episode_catch(&request->episode);
		PG_RE_THROW();
	}
	PG_END_TRY();

	if (outcome == OUTCOME_GRANTED)
		stats_count_acquired(request->scope, count_claims(request));
	else
		holds_abandon(request->steps, request->nsteps, request->ngranted);
	if (!request->session)
		CurrentResourceOwner = owner;
	if (request->contended)
		episode_end(&request->episode, outcome);
	return outcome;
}
