/*
 * locks.c
 *	  The view coord_locks.
 *
 * What is held comes from the server's lock table, so the view is true however
 * a lock was released.  Hold infos add names, and the waiters' slots add waits.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/lsyscache.h"

#include "server/activity.h"
#include "server/lockmgr.h"
#include "state/holdinfo.h"
#include "state/runlog.h"
#include "state/waiters.h"
#include "state/waitgraph.h"
#include "views/rows.h"

typedef struct Entry
{
	const HoldInfo *info;
	bool shown;
} Entry;

typedef struct View
{
	Rows rows;
	HoldInfoMark *mark; /* from before the lock table was read */
	Entry *entries;		/* sorted by compare_entries */
	int nentries;
	const Waiter *waiters;
	int nwaiters;
	Activities *activities;
	Bitmapset *settled; /* activities indexes: see is_stock */
	TimestampTz now;
} View;

typedef struct LockRow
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
} LockRow;

static int
compare_entries(const void *a, const void *b)
{
	const HoldInfo *left = ((const Entry *) a)->info;
	const HoldInfo *right = ((const Entry *) b)->info;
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
read_infos(View *view)
{
	HoldInfo *infos = holdinfo_read(&view->nentries);

	view->entries = palloc0(view->nentries * sizeof(Entry));
	for (int i = 0; i < view->nentries; i++)
		view->entries[i].info = &infos[i];
	qsort(view->entries, view->nentries, sizeof(Entry), compare_entries);
}

static Entry *
find_entry(const View *view, const LockRow *row, bool session)
{
	HoldInfo key;

	key.pid = row->pid;
	key.tag = *row->tag;
	key.mode = row->mode;
	key.session = session;
	return bsearch(&(Entry){&key}, view->entries, view->nentries, sizeof(Entry),
				   compare_entries);
}

static void
put_connection(View *view, int pid)
{
	const Activity *who = activities_find(view->activities, pid);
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
show(View *view, const LockRow *row)
{
	const char *datname = visible_database(row->database);
	bool advisory = row->tag->locktag_type == LOCKTAG_ADVISORY;
	Interval *duration = palloc0(sizeof(Interval));
	Rows *rows = &view->rows;

	if (datname == NULL)
		return;

	put_if(rows, row->pid != 0, Int32GetDatum(row->pid));
	put_name(rows, datname);
	put_connection(view, row->pid);
	if (row->label != NULL)
		put_label(rows, row->label, row->role);
	else
	{
		put_null(rows);
		put_null(rows);
	}
	put_if(rows, advisory, Int64GetDatum(tag_key(row->tag)));
	put_if(rows, advisory && tag_is_pair(row->tag),
		   Int32GetDatum((int32) row->tag->locktag_field2));
	put_text(rows, advisory ? mode_text(row->mode)
							: GetLockmodeName(DEFAULT_LOCKMETHOD, row->mode));
	put_if(rows, row->label != NULL, BoolGetDatum(row->session));
	put(rows, BoolGetDatum(row->granted));
	put_if(rows, row->label != NULL, Int64GetDatum(row->count));
	put_if(rows, row->since != 0, TimestampTzGetDatum(row->since));
	duration->time = duration_between(row->since, view->now);
	put_if(rows, row->since != 0, IntervalPGetDatum(duration));
	put_blockers(rows, row->blockers);
	rows_next(rows);
}

/*
 * A lock with no info is a stock lock, or one of ours that was released
 * between our two readings.  So ask again with the lock frozen: one of ours
 * that is held then also has its info then.
 *
 * Once is enough for a backend that has changed no info since the mark.
 * That once is needed, as there is no info either of a backend that has
 * both come and gone since; but such a backend holds no lock any more.
 */
static bool
is_stock(View *view, const LockRow *row)
{
	const Activity *who = activities_find(view->activities, row->pid);
	int number;
	LWLock *frozen;
	HoldInfo info;
	bool unchanged;
	bool stock;

	if (who == NULL)
		return row->pid == 0; /* prepared, or else gone */
	if (bms_is_member((int) (who - view->activities->entries), view->settled))
		return true;

	unchanged = !holdinfo_changed_since(view->mark, row->pid);
	number = proc_number_of(row->pid);
	if (number < 0)
		return false;

	frozen = lockmgr_freeze(row->tag);
	stock = lockmgr_involves(number, row->pid, row->tag, row->mode) &&
			!holdinfo_find(row->pid, row->tag, LOCKBIT_ON(row->mode), &info);
	LWLockRelease(frozen);

	if (stock && unchanged)
		view->settled = bms_add_member(view->settled,
									   (int) (who - view->activities->entries));
	return stock;
}

/* A waiter has a slot even if there was no room for its hold info. */
static bool
waits_in_dbcoord(const View *view, const LockRow *row)
{
	if (find_entry(view, row, false) || find_entry(view, row, true))
		return true;

	for (int i = 0; i < view->nwaiters; i++)
	{
		if (view->waiters[i].pid == row->pid &&
			tag_equal(&view->waiters[i].tag, row->tag))
			return true;
	}
	return false;
}

static void
show_held(View *view, LockRow row)
{
	bool has_info = false;

	row.granted = true;
	for (int session = 0; session <= 1; session++)
	{
		Entry *entry = find_entry(view, &row, session);

		if (entry == NULL)
			continue;
		row.label = &entry->info->label;
		row.role = entry->info->role;
		row.session = session;
		row.count = Max(entry->info->count, 1);
		row.since = entry->info->count > 0 ? entry->info->since : view->now;
		show(view, &row);
		has_info = entry->shown = true;
	}
	if (!has_info && is_stock(view, &row))
		show(view, &row);
}

static void
show_server_lock(View *view, const LockInstanceData *lock)
{
	LockRow row = {lock->pid, lock->locktag.locktag_field1, &lock->locktag};
	int number;

	for (row.mode = 1; row.mode <= AccessExclusiveLock; row.mode++)
	{
		if (lock->holdMask & LOCKBIT_ON(row.mode))
			show_held(view, row);
	}

	/* Our own waiters come later. */
	row.mode = lock->waitLockMode;
	if (row.mode != NoLock && !waits_in_dbcoord(view, &row) &&
		is_stock(view, &row) && (number = proc_number_of(lock->pid)) >= 0)
	{
		row.since = lock->waitStart;
		row.blockers = lockmgr_blockers(row.tag, row.mode, number);
		show(view, &row);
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

	name.id = utf8_from_server_cstring(psprintf("%s.%s", schema, table));
	label = palloc(sizeof(Label));
	label_set(label, &name);
	return label;
}

static void
show_waiter(View *view, const Waiter *waiter)
{
	LockRow row = {.pid = waiter->pid,
				   .database = waiter->database,
				   .tag = &waiter->tag,
				   .mode = waiter->mode,
				   .label = waiter_label(waiter),
				   .role = waiter->role,
				   .session = waiter->session,
				   .since = waiter->since};
	const Entry *entry = find_entry(view, &row, waiter->session);

	if (entry != NULL && entry->shown) /* just granted */
		return;
	row.blockers = waitgraph_blockers(waiter->number);
	show(view, &row);
}

PG_FUNCTION_INFO_V1(dbcoord_locks_1_0);
Datum
dbcoord_locks_1_0(PG_FUNCTION_ARGS)
{
	View view = {0};
	LOCKTAG run_flag =
		tag_from_pair(RUN_LOCK_CLASS, 1); /* nobody waits for it */
	LockData *table;

	rows_begin(&view.rows, fcinfo);
	view.mark = holdinfo_mark();
	table = GetLockStatusData();
	read_infos(&view);
	view.waiters = waiters_read(&view.nwaiters);
	view.activities = activities_read();
	view.now = GetCurrentTimestamp();

	for (int i = 0; i < table->nelements; i++)
	{
		CHECK_FOR_INTERRUPTS();
		if (table->locks[i].locktag.locktag_type == LOCKTAG_ADVISORY &&
			!tag_equal(&table->locks[i].locktag, &run_flag))
			show_server_lock(&view, &table->locks[i]);
	}
	for (int i = 0; i < view.nwaiters; i++)
		show_waiter(&view, &view.waiters[i]);
	return 0;
}
