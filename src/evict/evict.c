/*
 * evict.c
 *	  coord_evict: ending a lock's holders, and telling them why.
 *
 * A victim is signalled while its lock is frozen, so it cannot have released the
 * lock and gone on to other work.  The event is stored before the signal, and the
 * victim takes the words of its error from there.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "base/args.h"
#include "base/compat.h"
#include "core/report.h"
#include "evict/evict.h"
#include "server/activity.h"
#include "state/eventlog.h"

/* An intent is no hold on the lock itself. */
#define HOLDING_MODES (LOCKBIT_ON(MODE_SHARED) | LOCKBIT_ON(MODE_EXCLUSIVE))

/* The Blockers that hold the lock or a permit of it, but for this backend. */
static List *
find_holders(const LOCKTAG *tag)
{
	LOCKTAG semaphore = permit_tag(*tag, 0);
	List *holders = lockmgr_holders(tag, MODE_INTENT_EXCLUSIVE);
	List *numbers = list_make1_int(my_proc_number());
	ListCell *cell;

	holders = list_concat(holders, lockmgr_permit_holders(&semaphore,
														  MAX_PERMITS, NULL));
	foreach(cell, holders)
	{
		int number = ((Blocker *) lfirst(cell))->number;

		if (list_member_int(numbers, number))
			holders = foreach_delete_current(holders, cell);
		else
			numbers = lappend_int(numbers, number);
	}
	return holders;
}

static void
check_holder(const Blocker *holder, const LockName *name)
{
	if (holder->pid == 0)
		ereport(
			WARNING, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			errmsg(
				"lock %s is held by prepared transaction %u, which has no connection to end",
				name_quoted(name), holder->xid),
			errhint(
				"Find its gid in pg_prepared_xacts, and use ROLLBACK PREPARED or COMMIT PREPARED."));
	else if (!proc_may_terminate(holder->number))
		ereport(ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
				errmsg("permission denied to evict process %d from lock %s",
					   holder->pid, name_quoted(name)),
				errdetail("Nobody was evicted."),
				errhint("It takes the same rights as pg_terminate_backend()."));
}

/* What the evictions of one call have in common.  The evictor is the blocker. */
static Event
describe_eviction(const LockName *name, const text *reason)
{
	Event event = {.kind = EVENT_EVICTED,
				   .database = MyDatabaseId,
				   .nblockers = 1,
				   .blockers = {MyProcPid}};
	char *detail = psprintf("by role %s",
							id_quoted(utf8_from_server_cstring(
								GetUserNameFromId(GetOuterUserId(), false))));

	if (reason != NULL)
		detail = psprintf("%s, with the reason %s", detail,
						  id_quoted(utf8_from_text(reason)));
	event_set_detail(&event, detail);
	label_set(&event.label, name);
	strlcpy(event.blocker_application, application_name, NAMEDATALEN);
	return event;
}

/* False if it holds the lock no longer. */
static bool
evict(const Blocker *holder, LOCKTAG tag, Event event)
{
	Activity activity;
	HoldInfo info;
	LWLock *frozen;
	bool holds;

	if (holder->permit > 0)
		tag = permit_tag(tag, holder->permit);
	event.pid = holder->pid;
	if (activity_of(holder->pid, &activity))
	{
		event.role = activity.role;
		strlcpy(event.application, activity.application, NAMEDATALEN);
	}
	if (holdinfo_find(holder->pid, &tag, HOLDING_MODES, &info))
		event.duration = duration_between(info.since, GetCurrentTimestamp());

	frozen = lockmgr_freeze(&tag);
	holds = lockmgr_holds(holder->number, holder->pid, &tag, HOLDING_MODES);
	if (holds)
	{
		events_store(&event);
		proc_terminate(holder->pid);
	}
	LWLockRelease(frozen);

	if (holds)
		eventlog_write(&event);
	return holds;
}

PG_FUNCTION_INFO_V1(dbcoord_evict);
Datum
dbcoord_evict(PG_FUNCTION_ARGS)
{
	LockName name;
	LOCKTAG tag;
	Event event;
	List *holders;
	ListCell *cell;
	int evicted = 0;

	name.scope = arg_scope(fcinfo, 0);
	name.id = arg_id(fcinfo, 1);
	if (!utf8_equal(name.scope, utf8_from_cstring(SCOPE_GUARD)))
		refuse_reserved_scope(name.scope);
	event =
		describe_eviction(&name, PG_ARGISNULL(2) ? NULL : PG_GETARG_TEXT_PP(2));
	shmem_attach_if_possible();

	tag = tag_from_key(name_key(&name));
	holders = find_holders(&tag);
	foreach(cell, holders)
		check_holder(lfirst(cell), &name);

	foreach(cell, holders)
	{
		const Blocker *holder = lfirst(cell);

		evicted += holder->pid != 0 && evict(holder, tag, event);
	}
	PG_RETURN_INT32(evicted);
}

/* Make the message of our termination say why, in the log and to the client. */
void
evict_explain(ErrorData *error)
{
	Event event;

	if (error->elevel != FATAL || error->sqlerrcode != ERRCODE_ADMIN_SHUTDOWN ||
		!events_find_own(EVENT_EVICTED, &event))
		return;

	reword_error(
		error,
		(Complaint){
			ERRCODE_ADMIN_SHUTDOWN,
			psprintf(
				"terminating connection because it was evicted from lock %s",
				label_quoted(&event.label)),
			psprintf("It was evicted %s.", utf8_to_server(event.detail)),
			"Its open transaction was rolled back, and all its locks are released.",
			"coord_evicted"});
}
