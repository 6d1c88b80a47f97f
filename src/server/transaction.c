/*
 * transaction.c
 *	  Ending and looking into the current transaction.
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/spi.h"
#include "utils/guc.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"

#include "base/compat.h"
#include "server/transaction.h"

StaticAssertDecl(CACHED_SUBXIDS <= PGPROC_MAX_CACHED_SUBXIDS,
				 "the cache of subtransaction ids has shrunk");

/* Begin a procedure that commits, or refuse where it cannot. */
void
procedure_begin(FunctionCallInfo fcinfo, const char *name, const char *hint)
{
	if (fcinfo->context == NULL || !IsA(fcinfo->context, CallContext) ||
		((CallContext *) fcinfo->context)->atomic || IsSubTransaction())
		ereport(ERROR, errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
				errmsg("%s cannot run inside a transaction block or a function",
					   name),
				errdetail("It commits while it waits."), errhint("%s", hint));

	if (SPI_connect_ext(SPI_OPT_NONATOMIC) != SPI_OK_CONNECT)
		elog(ERROR, "could not connect to SPI");
}

/* End the procedure's transaction, and begin one that has no snapshot. */
void
procedure_commit(void)
{
	SPI_commit();
	SPI_start_transaction();
	InvalidateCatalogSnapshot();
}

void
procedure_end(void)
{
	SPI_finish();
}

/*
 * Do work in a subtransaction, which is kept only if the work returns true.
 * Returns the error that ended it, or NULL.
 */
ErrorData *
subtransaction_try(TransactionWork work, void *arg)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData *volatile error = NULL;
	volatile bool kept = false;

	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(context);
	PG_TRY();
	{
		if (work(arg))
		{
			ReleaseCurrentSubTransaction();
			kept = true;
		}
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
	}
	PG_END_TRY();

	if (!kept)
		RollbackAndReleaseCurrentSubTransaction();
	MemoryContextSwitchTo(context);
	CurrentResourceOwner = owner;
	return error;
}

/* Is it a cancel or a failed wait for a lock, and no fault of the work itself? */
bool
error_is_interruption(const ErrorData *error)
{
	return error->sqlerrcode == ERRCODE_QUERY_CANCELED ||
		   error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE ||
		   error->sqlerrcode == ERRCODE_T_R_DEADLOCK_DETECTED;
}

/* Change a setting until the end of the current NewGUCNestLevel. */
void
setting_override(const char *name, const char *value)
{
	(void) set_config_option(name, value, PGC_USERSET, PGC_S_SESSION,
							 GUC_ACTION_SAVE, true, ERROR, false);
}

/* Tells this backend's transactions apart. */
uint32
transaction_number(void)
{
	return proc_lxid(MyProc);
}

/* How many subtransaction ids are in this backend's cache; -1 if it overflowed. */
int
transaction_subxids(void)
{
	return MyProc->subxidStatus.overflowed ? -1 : MyProc->subxidStatus.count;
}
