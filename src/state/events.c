/*
 * events.c
 *	  The most recent things of each kind that a DBA may ask about.
 *
 * Each kind has a ring of its own, in which the newest replaces the oldest.  So
 * a flood of one kind pushes out no other.
 *
 * Locking: one LWLock over all rings.  No other lock is taken under it.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/guc.h"

#include "server/activity.h"
#include "server/lockmgr.h"
#include "state/config.h"
#include "state/eventlog.h"

const EventKindInfo event_kinds[EVENT_KINDS] = {
	[EVENT_TIMEOUT] = {"timeout", LOG_GROUP_TIMEOUT, 1024},
	[EVENT_REJECTION] = {"rejection", LOG_GROUP_TIMEOUT, 256},
	[EVENT_DEADLOCK] = {"deadlock", LOG_GROUP_TIMEOUT, 256},
	[EVENT_LONG_HOLD] = {"long hold", 0, 256}, /* it has a line of its own */
	[EVENT_HOLD_LIMIT] = {"hold limit", LOG_GROUP_EVICT, 256},
	[EVENT_EVICTED] = {"evicted", LOG_GROUP_EVICT, 256},
	[EVENT_GUARD_TAKEN] = {"guard taken", LOG_GROUP_GUARD, 256},
	[EVENT_GUARD_ENDED] = {"guard ended", LOG_GROUP_GUARD, 256},
	[EVENT_GUARD_YIELD] = {"guard yield", LOG_GROUP_GUARD, 256},
	[EVENT_DDL_RETRY] = {"ddl retry", LOG_GROUP_DDL, 256},
	[EVENT_DDL_BLOCKING] = {"ddl blocking", LOG_GROUP_DDL, 256},
	[EVENT_DDL_HAZARD] = {"ddl hazard", LOG_GROUP_DDL, 256},
	[EVENT_DDL_JOB] = {"ddl job", LOG_GROUP_DDL, 256},
	[EVENT_LEASE_TAKEOVER] = {"lease takeover", LOG_GROUP_LEASE, 256},
	[EVENT_LEASE_EXPIRED] = {"lease expired", LOG_GROUP_LEASE, 256},
};

typedef struct Events
{
	LWLock lock;
	uint64 serial;
	int next[EVENT_KINDS];
	Event rings[FLEXIBLE_ARRAY_MEMBER];
} Events;

static Events *events;

/* Where a kind's ring begins.  That of EVENT_KINDS is the end of them all. */
static int
ring_start(EventKind kind)
{
	int start = 0;

	for (int i = 0; i < (int) kind; i++)
		start += event_kinds[i].capacity;
	return start;
}

static Size
events_size(void)
{
	return offsetof(Events, rings) + ring_start(EVENT_KINDS) * sizeof(Event);
}

static void
events_initialize(void *address)
{
	shmem_initialize_lock(&((Events *) address)->lock);
}

static void
events_attach(void *address)
{
	events = address;
}

const SharedPart events_part = {events_size, events_initialize, events_attach};

static void
set_blockers(Event *event, List *blockers)
{
	Activity first;

	event->nblockers = Min(list_length(blockers), EVENT_BLOCKERS);
	for (int i = 0; i < event->nblockers; i++)
		event->blockers[i] = ((Blocker *) list_nth(blockers, i))->pid;

	if (activity_of(event->blockers[0], &first))
		strlcpy(event->blocker_application, first.application, NAMEDATALEN);
}

/* The detail is in the database's encoding, and may be cut short. */
void
event_set_detail(Event *event, const char *detail)
{
	utf8_copy(event->detail, utf8_from_server_cstring(detail),
			  EVENT_DETAIL_BYTES);
}

/* Raises no error. */
void
events_store(Event *event)
{
	int *next;

	if (events == NULL)
		return;

	next = &events->next[event->kind];
	LWLockAcquire(&events->lock, LW_EXCLUSIVE);
	event->serial = events->serial++;
	event->occurred_at = GetCurrentTimestamp();
	events->rings[ring_start(event->kind) + *next] = *event;
	*next = (*next + 1) % event_kinds[event->kind].capacity;
	LWLockRelease(&events->lock);
}

static void
publish(Event *event)
{
	event->database = MyDatabaseId;
	event->pid = MyProcPid;
	strlcpy(event->application, application_name, NAMEDATALEN);
	events_store(event);
	eventlog_write(event);
}

/* Without Blockers this can run during commit. */
void
events_record(EventKind kind, const Label *label, Oid role, Duration duration,
			  List *blockers)
{
	Event event = {kind, .role = role, .duration = duration, .label = *label};

	if (blockers != NIL)
		set_blockers(&event, blockers);
	publish(&event);
}

/* "detail" may be NULL. */
void
events_note(EventKind kind, const LockName *name, Duration duration,
			const char *detail)
{
	Event event = {kind, .role = GetOuterUserId(), .duration = duration};

	label_set(&event.label, name);
	if (detail != NULL)
		event_set_detail(&event, detail);
	publish(&event);
}

/* Any event of this kind about this backend, and not an earlier one of its pid. */
bool
events_find_own(EventKind kind, Event *result)
{
	bool found = false;

	if (events == NULL)
		return false;

	LWLockAcquire(&events->lock, LW_SHARED);
	for (int i = 0; i < event_kinds[kind].capacity && !found; i++)
	{
		*result = events->rings[ring_start(kind) + i];
		found =
			result->pid == MyProcPid && result->occurred_at >= MyStartTimestamp;
	}
	LWLockRelease(&events->lock);
	return found;
}

static int
compare_serials(const void *a, const void *b)
{
	uint64 left = ((const Event *) a)->serial;
	uint64 right = ((const Event *) b)->serial;

	return (left > right) - (left < right);
}

/* Oldest first. */
Event *
events_read(int *count)
{
	int capacity = ring_start(EVENT_KINDS);
	Event *copies = palloc(capacity * sizeof(Event));

	*count = 0;
	LWLockAcquire(&events->lock, LW_SHARED);
	for (int i = 0; i < capacity; i++)
	{
		if (events->rings[i].kind != EVENT_NONE)
			copies[(*count)++] = events->rings[i];
	}
	LWLockRelease(&events->lock);
	qsort(copies, *count, sizeof(Event), compare_serials);
	return copies;
}

/* A NULL scope means all. */
void
events_forget(Oid database, const char *scope)
{
	int capacity = ring_start(EVENT_KINDS);

	LWLockAcquire(&events->lock, LW_EXCLUSIVE);
	for (int i = 0; i < capacity; i++)
	{
		Event *event = &events->rings[i];

		if (event->database == database &&
			(scope == NULL || strcmp(event->label.scope, scope) == 0))
			event->kind = EVENT_NONE;
	}
	LWLockRelease(&events->lock);
}
