/*
 * locks.c
 *	  The view coord_locks.
 *
 * What is held comes from the server's lock table, so the view is true however
 * a lock was released.  The board adds names, and the waiters' slots add waits.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/procarray.h"
#include "utils/lsyscache.h"

#include "base/compat.h"
#include "server/activity.h"
#include "server/lockmgr.h"
#include "state/board.h"
#include "state/waiters.h"
#include "state/waitgraph.h"
#include "views/rows.h"

typedef struct Entry
{
	const Posting *posting;
	bool shown;
} Entry;

typedef struct View
{
	Rows rows;
	BoardMark *mark; /* from before the lock table was read */
	Entry *entries;	 /* sorted by compare_entries */
	int nentries;
	const Waiter *waiters;
	int nwaiters;
	Roster *roster;
	Bitmapset *settled; /* roster indexes: see is_stock */
	TimestampTz now;
} View;

typedef struct Line
{
	int pid;
	Oid database;
	const LOCKTAG *tag;
	LOCKMODE mode;
	bool granted;
	TimestampTz since; /* 0 if not known */
	List *blockers;

	/* A stock lock has no label, and none of the rest. */
	const Label *label;
	Oid role;
	bool session;
	int64 count;
} Line;

static int
compare_entries(const void *a, const void *b)
{
	const Posting *left = ((const Entry *) a)->posting;
	const Posting *right = ((const Entry *) b)->posting;
	int order = memcmp(&left->tag, &right->tag, sizeof(LOCKTAG));

	if (order != 0)
		return order;
	if (left->pid != right->pid)
		return left->pid - right->pid;
	if (left->mode != right->mode)
		return left->mode - right->mode;
	return (int) left->session - (int) right->session;
}

static void
read_board(View *view)
{
	Posting *postings = board_read(&view->nentries);

	view->entries = palloc0(view->nentries * sizeof(Entry));
	for (int i = 0; i < view->nentries; i++)
		view->entries[i].posting = &postings[i];
	qsort(view->entries, view->nentries, sizeof(Entry), compare_entries);
}

static Entry *
find_entry(const View *view, const Line *line, bool session)
{
	Posting key;

	key.pid = line->pid;
	key.tag = *line->tag;
	key.mode = line->mode;
	key.session = session;
	return bsearch(&(Entry){&key}, view->entries, view->nentries, sizeof(Entry),
				   compare_entries);
}

static void
put_connection(View *view, int pid)
{
	const Activity *who = roster_find(view->roster, pid);
	Rows *rows = &view->rows;

	put_name(rows, who ? GetUserNameFromId(who->role, true) : NULL);
	put_text(rows, who ? who->application : NULL);
	put_text(rows,
			 who && may_see_role(who->role) ? activity_state_text(who) : NULL);
}

static void
put_blockers(Rows *rows, List *blockers)
{
	int *pids = palloc(list_length(blockers) * sizeof(int));
	ListCell *cell;

	foreach(cell, blockers)
		pids[foreach_current_index(cell)] = ((Blocker *) lfirst(cell))->pid;
	put_pids(rows, pids, list_length(blockers));
}

static void
show(View *view, const Line *line)
{
	const char *datname = visible_database(line->database);
	bool advisory = line->tag->locktag_type == LOCKTAG_ADVISORY;
	Interval *duration = palloc0(sizeof(Interval));
	Rows *rows = &view->rows;

	if (datname == NULL)
		return;

	put_if(rows, line->pid != 0, Int32GetDatum(line->pid));
	put_name(rows, datname);
	put_connection(view, line->pid);
	if (line->label != NULL)
		put_label(rows, line->label, line->role);
	else
	{
		put_null(rows);
		put_null(rows);
	}
	put_if(rows, advisory, Int64GetDatum(tag_key(line->tag)));
	put_if(rows, advisory && tag_is_pair(line->tag),
		   Int32GetDatum((int32) line->tag->locktag_field2));
	put_text(rows, advisory ? mode_text(line->mode)
							: GetLockmodeName(DEFAULT_LOCKMETHOD, line->mode));
	put_if(rows, line->label != NULL, BoolGetDatum(line->session));
	put(rows, BoolGetDatum(line->granted));
	put_if(rows, line->label != NULL, Int64GetDatum(line->count));
	put_if(rows, line->since != 0, TimestampTzGetDatum(line->since));
	duration->time = duration_between(line->since, view->now);
	put_if(rows, line->since != 0, IntervalPGetDatum(duration));
	put_blockers(rows, line->blockers);
	rows_next(rows);
}

/*
 * A lock with no posting is a stock lock, or one of ours that was released
 * between our two readings.  So ask again with the lock frozen: one of ours
 * that is held then is also posted then.
 *
 * Once is enough for a backend that has changed no posting since the mark.
 * That once is needed, as the board also knows nothing of a backend that has
 * both come and gone since; but such a backend holds no lock any more.
 */
static bool
is_stock(View *view, const Line *line)
{
	const Activity *who = roster_find(view->roster, line->pid);
	PGPROC *proc;
	LWLock *frozen;
	Posting posting;
	bool unchanged;
	bool stock;

	if (who == NULL)
		return line->pid == 0; /* prepared, or else gone */
	if (bms_is_member((int) (who - view->roster->entries), view->settled))
		return true;

	unchanged = !board_changed_since(view->mark, line->pid);
	proc = BackendPidGetProc(line->pid);
	if (proc == NULL)
		return false;

	frozen = lockmgr_freeze(line->tag);
	stock = proc->pid == line->pid &&
			lockmgr_involves(proc, line->tag, line->mode) &&
			!board_find(line->pid, line->tag, LOCKBIT_ON(line->mode), &posting);
	LWLockRelease(frozen);

	if (stock && unchanged)
		view->settled =
			bms_add_member(view->settled, (int) (who - view->roster->entries));
	return stock;
}

/* A waiter has a slot even if the board had no room for its posting. */
static bool
waits_in_dbcoord(const View *view, const Line *line)
{
	if (find_entry(view, line, false) || find_entry(view, line, true))
		return true;

	for (int i = 0; i < view->nwaiters; i++)
	{
		if (view->waiters[i].pid == line->pid &&
			tag_equal(&view->waiters[i].tag, line->tag))
			return true;
	}
	return false;
}

static void
show_held(View *view, Line line)
{
	bool posted = false;

	line.granted = true;
	for (int session = 0; session <= 1; session++)
	{
		Entry *entry = find_entry(view, &line, session);

		if (entry == NULL)
			continue;
		line.label = &entry->posting->label;
		line.role = entry->posting->role;
		line.session = session;
		line.count = Max(entry->posting->count, 1);
		line.since =
			entry->posting->count > 0 ? entry->posting->since : view->now;
		show(view, &line);
		posted = entry->shown = true;
	}
	if (!posted && is_stock(view, &line))
		show(view, &line);
}

static void
show_server_lock(View *view, const LockInstanceData *lock)
{
	Line line = {lock->pid, lock->locktag.locktag_field1, &lock->locktag};
	PGPROC *proc;

	for (line.mode = 1; line.mode <= AccessExclusiveLock; line.mode++)
	{
		if (lock->holdMask & LOCKBIT_ON(line.mode))
			show_held(view, line);
	}

	/* Our own waiters come later. */
	line.mode = lock->waitLockMode;
	if (line.mode != NoLock && !waits_in_dbcoord(view, &line) &&
		is_stock(view, &line) && (proc = BackendPidGetProc(lock->pid)) != NULL)
	{
		line.since = lock->waitStart;
		line.blockers = lockmgr_blockers(line.tag, line.mode, proc);
		show(view, &line);
	}
}

/* Paced DDL learns what it waits for only afterwards: name the table for it. */
static const Label *
waiter_label(const Waiter *waiter)
{
	const LOCKTAG *tag = &waiter->tag;
	LockName name = {utf8_from_cstring(waiter->label.scope)};
	Label *label;
	char *table;
	char *schema;

	if (waiter->label.id[0] != '\0' || tag->locktag_type != LOCKTAG_RELATION ||
		tag->locktag_field1 != MyDatabaseId)
		return &waiter->label;

	table = get_rel_name(tag->locktag_field2);
	schema = get_namespace_name(get_rel_namespace(tag->locktag_field2));
	if (table == NULL || schema == NULL)
		return &waiter->label;

	table = psprintf("%s.%s", schema, table);
	name.id = utf8_from_server(table, (int) strlen(table));
	label = palloc(sizeof(Label));
	label_set(label, &name);
	return label;
}

static void
show_waiter(View *view, const Waiter *waiter)
{
	Line line = {.pid = waiter->pid,
				 .database = waiter->database,
				 .tag = &waiter->tag,
				 .mode = waiter->mode,
				 .label = waiter_label(waiter),
				 .role = waiter->role,
				 .session = waiter->session,
				 .since = waiter->since};
	const Entry *entry = find_entry(view, &line, waiter->session);

	if (entry != NULL && entry->shown) /* just granted */
		return;
	line.blockers = waitgraph_blockers(waiter->number);
	show(view, &line);
}

PG_FUNCTION_INFO_V1(dbcoord_locks_1_0);
Datum
dbcoord_locks_1_0(PG_FUNCTION_ARGS)
{
	View view = {0};
	LockData *table;

	rows_begin(&view.rows, fcinfo);
	view.mark = board_mark();
	table = GetLockStatusData();
	read_board(&view);
	view.waiters = waiters_read(&view.nwaiters);
	view.roster = roster_read();
	view.now = GetCurrentTimestamp();

	for (int i = 0; i < table->nelements; i++)
	{
		CHECK_FOR_INTERRUPTS();
		if (table->locks[i].locktag.locktag_type == LOCKTAG_ADVISORY)
			show_server_lock(&view, &table->locks[i]);
	}
	for (int i = 0; i < view.nwaiters; i++)
		show_waiter(&view, &view.waiters[i]);
	return 0;
}
