/*
 * protect.c
 *	  Refusing a lock that would protect nothing.
 *
 * A lock that ends with a transaction that does nothing else is refused at the
 * commit.  Until then the server does not know whether a pipeline has more
 * statements for that transaction.
 *
 * A lock whose snapshot hides the work of an earlier holder is refused when a
 * table is to be read on that snapshot.  A transaction that only goes on to
 * commit, or to insert, has done nothing wrong.
 */
#include "postgres.h"

#include "access/xact.h"
#include "nodes/parsenodes.h"
#include "utils/snapmgr.h"

#include "core/protect.h"
#include "core/report.h"
#include "server/callsite.h"
#include "server/transaction.h"
#include "state/writers.h"

/* What the commit is to refuse, unless the transaction does more. */
static const char *idle_lock;
static const char *idle_hint;

/* The stale snapshot, if xmax is valid.  Any newer one differs in these two. */
static TransactionId stale_xmax;
static uint32 stale_xcnt;
static Label stale_lock;

/* For a call that callsite_is_alone. */
void
protect_refuse_at_commit(const char *what, const char *hint)
{
	idle_lock = what;
	idle_hint = hint;
	callsite_forget_work();
}

/* What a DO block did before a procedure must not hinge on whether that waits. */
void
protect_commit_callers_work(void)
{
	const Label *step = holds_any_in_scope(SCOPE_ONCE);

	if (step != NULL)
		ereport(
			ERROR, errcode(ERRCODE_INVALID_TRANSACTION_TERMINATION),
			errmsg("this procedure cannot run under the claim of step %s",
				   id_quoted(utf8_from_cstring(step->id))),
			errdetail(
				"It commits, which would record the step before it is done."),
			errhint(
				"Call it before coord_once, or COMMIT first if the step is done."));
	procedure_commit();
}

static void
refuse_stale_snapshot(void)
{
	ereport(
		ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
		errmsg("could not serialize access: the snapshot is older than lock %s",
			   label_quoted(&stale_lock)),
		errdetail("It may hide what an earlier holder of the lock committed."),
		errhint(
			"Retry the transaction. To avoid this error, lock in a statement of its own under READ COMMITTED, or take a session lock before BEGIN."),
		errreason("coord_stale_snapshot"));
}

static bool
is_stale(Snapshot snapshot)
{
	return snapshot->xmax == stale_xmax && snapshot->xcnt == stale_xcnt;
}

static bool
reads_stale_rows(const QueryDesc *query)
{
	return is_stale(query->snapshot) && query_reads_other_rows(query);
}

/* The snapshot on which the caller goes on under its lock, or NULL for a new one. */
static Snapshot
lasting_snapshot(void)
{
	const QueryDesc *query;

	if (IsolationUsesXactSnapshot())
		return FirstSnapshotSet && !IsolationIsSerializable()
				   ? GetTransactionSnapshot()
				   : NULL;
	query = callsite_query();
	return query != NULL && query_writes(query) ? query->snapshot : NULL;
}

/* Call once all requests are granted, while they can still be given back. */
void
protect_check_snapshot(const Call *call)
{
	Snapshot snapshot = lasting_snapshot();

	for (int i = 0; snapshot != NULL && i < call->ngranted; i++)
	{
		const Request *request = &call->requests[i];
		bool waited_for_old_code =
			call->contended &&
			tag_equal(&request->tag, &call->contention.waiter.tag) &&
			strcmp(call->contention.waiter.label.scope, SCOPE_LEGACY) == 0;

		if (!writers_hidden(&request->tag, request->mode, snapshot,
							waited_for_old_code))
			continue;

		stale_xmax = snapshot->xmax;
		stale_xcnt = snapshot->xcnt;
		label_set(&stale_lock, &request->name);
		if (IsolationUsesXactSnapshot() ? callsite_any_query(reads_stale_rows)
										: reads_stale_rows(callsite_query()))
			refuse_stale_snapshot();
		return;
	}
}

/* A table is about to be read on the active snapshot, but not by a query. */
void
protect_before_read(void)
{
	if (TransactionIdIsValid(stale_xmax) && ActiveSnapshotSet() &&
		is_stale(GetActiveSnapshot()))
		refuse_stale_snapshot();
}

/*
 * Under READ COMMITTED, the stale snapshot is also that of the STABLE functions
 * that the locking statement calls.  A cursor from before has no claim to the lock.
 */
void
protect_before_query(const QueryDesc *query)
{
	if (unlikely(TransactionIdIsValid(stale_xmax)) &&
		is_stale(query->snapshot) &&
		(IsolationUsesXactSnapshot() || !query->already_executed) &&
		query_reads_rows(query))
		refuse_stale_snapshot();
}

void
protect_before_utility(const Node *statement)
{
	if (IsA(statement, CopyStmt) && !((const CopyStmt *) statement)->is_from &&
		((const CopyStmt *) statement)->relation != NULL)
		protect_before_read();
}

void
protect_before_commit(void)
{
	FullTransactionId writer = GetTopFullTransactionIdIfAny();

	if (unlikely(idle_lock != NULL) && !callsite_saw_work())
		ereport(ERROR, errcode(ERRCODE_NO_ACTIVE_SQL_TRANSACTION),
				errmsg("cannot take %s in a transaction that does nothing else",
					   idle_lock),
				errdetail("It would end with this statement, before any work."),
				errhint("%s", idle_hint));
	if (FullTransactionIdIsValid(writer))
		holds_note_writer(writer);
}

void
protect_after_transaction(void)
{
	idle_lock = NULL;
	stale_xmax = InvalidTransactionId;
	callsite_forget_work();
}
