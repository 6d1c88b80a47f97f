/*
 * holdinfo.c
 *	  The names and times of each backend's locks, in shared memory.
 *
 * The server's lock table says who holds what, and a HoldInfo adds the name.  It
 * is added before the lock is requested and removed after the lock is released,
 * so whatever dbcoord holds at an instant has its HoldInfo at that instant.
 *
 * Locking: none.  A page has one writer, and readers copy a HoldInfo until its
 * version is even and unchanged.  Each backend has a home page; one that needs
 * more takes spare pages by compare-and-swap.  When those run out it uses
 * private memory, and its locks show up without names.
 */
#include "postgres.h"

#include "lib/ilist.h"
#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "utils/memutils.h"

#include "server/lockmgr.h"
#include "state/holdinfo.h"

#define PAGE_INFOS 32
#define ALL_FREE PG_UINT32_MAX
#define MAX_SPARE_PAGES 1024

typedef struct pg_attribute_aligned(PG_CACHE_LINE_SIZE) SharedPage
{
	pg_atomic_uint32 owner; /* a pid, or 0 */
	uint32 changes;			/* of a home page: to all of its owner's pages */
	HoldInfo infos[PAGE_INFOS];
}
SharedPage;

typedef struct SharedInfos
{
	pg_atomic_uint64 unshared;
	SharedPage pages[FLEXIBLE_ARRAY_MEMBER]; /* home pages, then spare ones */
} SharedInfos;

/* The owner's view of a page. */
typedef struct OwnPage
{
	dlist_node node; /* in open_pages, if there is room */
	uint32 free;	 /* a bit for each info */
	SharedPage *shared;
} OwnPage;

struct HoldInfoMark
{
	int pid;
	uint32 changes;
};

static SharedInfos *shared_infos;
static OwnPage home;
static dlist_head open_pages = DLIST_STATIC_INIT(open_pages);

static int
page_count(void)
{
	return MaxBackends +
		   (int) Min(lockmgr_table_size() / PAGE_INFOS, MAX_SPARE_PAGES);
}

static Size
holdinfo_size(void)
{
	return offsetof(SharedInfos, pages) +
		   mul_size(page_count(), sizeof(SharedPage));
}

static void
holdinfo_initialize(void *address)
{
	SharedInfos *fresh = address;

	pg_atomic_init_u64(&fresh->unshared, 0);
	for (int i = 0; i < page_count(); i++)
		pg_atomic_init_u32(&fresh->pages[i].owner, 0);
}

/* At exit every info has been removed, so only the home page is left. */
static void
holdinfo_attach(void *address)
{
	shared_infos = address;
	if (shared_infos == NULL)
	{
		pg_atomic_write_u32(&home.shared->owner, 0);
		dlist_init(&open_pages);
		return;
	}
	home.shared = &shared_infos->pages[my_proc_number()];
	home.free = ALL_FREE;
	pg_atomic_write_u32(&home.shared->owner, MyProcPid);
	dlist_push_head(&open_pages, &home.node);
}

const SharedPart holdinfo_part = {holdinfo_size, holdinfo_initialize,
								  holdinfo_attach};

static bool
take_spare_page(void)
{
	static int cursor;
	int spares = page_count() - MaxBackends;
	OwnPage *page = MemoryContextAlloc(TopMemoryContext, sizeof(OwnPage));

	for (int i = 0; i < spares; i++, cursor = (cursor + 1) % spares)
	{
		SharedPage *shared =
			&shared_infos->pages[MaxBackends + (MyProcPid + cursor) % spares];
		uint32 nobody = 0;

		if (pg_atomic_read_u32(&shared->owner) == 0 &&
			pg_atomic_compare_exchange_u32(&shared->owner, &nobody, MyProcPid))
		{
			page->shared = shared;
			page->free = ALL_FREE;
			dlist_push_tail(&open_pages, &page->node);
			return true;
		}
	}
	pfree(page);
	pg_atomic_fetch_add_u64(&shared_infos->unshared, 1);
	return false;
}

static HoldInfo *
allocate_info(void)
{
	OwnPage *page;
	HoldInfo *info;

	if (dlist_is_empty(&open_pages) &&
		(shared_infos == NULL || !take_spare_page()))
		return MemoryContextAllocZero(TopMemoryContext, sizeof(HoldInfo));

	page = dlist_head_element(OwnPage, node, &open_pages);
	info = &page->shared->infos[pg_rightmost_one_pos32(page->free)];
	info->page = page;
	page->free &= page->free - 1;
	if (page->free == 0)
		dlist_delete(&page->node);
	return info;
}

static void
free_info(HoldInfo *info)
{
	OwnPage *page = info->page;

	if (page == NULL)
	{
		pfree(info);
		return;
	}

	if (page->free == 0)
		dlist_push_head(&open_pages, &page->node);
	page->free |= 1U << (info - page->shared->infos);

	if (page->free == ALL_FREE && page != &home)
	{
		dlist_delete(&page->node);
		pg_atomic_exchange_u32(&page->shared->owner, 0);
		pfree(page);
	}
}

/* Nothing between these two may raise an error: readers would spin forever. */
static inline void
begin_change(HoldInfo *info)
{
	if (info->page != NULL)
		home.shared->changes++;
	info->version++;
	pg_write_barrier();
}

static inline void
end_change(HoldInfo *info)
{
	pg_write_barrier();
	info->version++;
}

HoldInfo *
holdinfo_add(const LOCKTAG *tag, LOCKMODE mode, bool session,
			 const LockName *name)
{
	HoldInfo *info = allocate_info();

	begin_change(info);
	info->pid = MyProcPid;
	info->tag = *tag;
	info->mode = mode;
	info->role = GetOuterUserId();
	info->count = 0;
	info->since = 0;
	info->session = session;
	info->named = false;
	label_set(&info->label, name);
	end_change(info);
	return info;
}

void
holdinfo_update(HoldInfo *info, int64 count, bool named, TimestampTz since)
{
	begin_change(info);
	info->count = count;
	info->named = named;
	info->since = since;
	end_change(info);
}

void
holdinfo_rename(HoldInfo *info, const LockName *name)
{
	begin_change(info);
	label_set(&info->label, name);
	end_change(info);
}

void
holdinfo_remove(HoldInfo *info)
{
	begin_change(info);
	info->pid = 0;
	end_change(info);
	free_info(info);
}

/* Copy an info; false if it is unused. */
static bool
copy_info(const HoldInfo *info, HoldInfo *copy)
{
	const volatile HoldInfo *shared = info;

	for (int tries = 0; shared->pid != 0; tries++)
	{
		uint32 version = shared->version;

		pg_read_barrier();
		memcpy(copy, info, sizeof(HoldInfo));
		pg_read_barrier();
		if (version % 2 == 0 && version == shared->version)
			return copy->pid != 0;

		/* The owner may have lost its processor in the middle of a change. */
		if (tries > 100)
			pg_usleep(100);
		CHECK_FOR_INTERRUPTS();
	}
	return false;
}

/* Copy all infos.  Each is consistent, but they are not of one instant. */
HoldInfo *
holdinfo_read(int *count)
{
	int capacity = PAGE_INFOS;
	HoldInfo *copies = palloc(capacity * sizeof(HoldInfo));

	*count = 0;
	for (int i = 0, pages = page_count(); i < pages; i++)
	{
		SharedPage *page = &shared_infos->pages[i];

		if (pg_atomic_read_u32(&page->owner) == 0)
			continue;
		if (*count + PAGE_INFOS > capacity)
		{
			capacity *= 2;
			copies = repalloc(copies, capacity * sizeof(HoldInfo));
		}
		for (int j = 0; j < PAGE_INFOS; j++)
		{
			if (copy_info(&page->infos[j], &copies[*count]))
				(*count)++;
		}
	}
	return copies;
}

/* Find a backend's info of a tag in any of these modes. */
bool
holdinfo_find(int pid, const LOCKTAG *tag, LOCKMASK modes, HoldInfo *result)
{
	if (shared_infos == NULL || pid == 0)
		return false;

	for (int i = 0, pages = page_count(); i < pages; i++)
	{
		SharedPage *page = &shared_infos->pages[i];

		if (pg_atomic_read_u32(&page->owner) != (uint32) pid)
			continue;
		for (int j = 0; j < PAGE_INFOS; j++)
		{
			if (tag_equal(&page->infos[j].tag, tag) &&
				copy_info(&page->infos[j], result) && result->pid == pid &&
				tag_equal(&result->tag, tag) &&
				(LOCKBIT_ON(result->mode) & modes))
				return true;
		}
	}
	return false;
}

static HoldInfoMark
read_mark(int number)
{
	volatile SharedPage *page = &shared_infos->pages[number];

	return (HoldInfoMark){(int) pg_atomic_read_u32(&page->owner),
						  page->changes};
}

HoldInfoMark *
holdinfo_mark(void)
{
	HoldInfoMark *marks = palloc(MaxBackends * sizeof(HoldInfoMark));

	for (int number = 0; number < MaxBackends; number++)
		marks[number] = read_mark(number);
	pg_read_barrier();
	return marks;
}

/* False also for a backend that has both come and gone since the mark. */
bool
holdinfo_changed_since(const HoldInfoMark *marks, int pid)
{
	pg_read_barrier();
	for (int number = 0; pid != 0 && number < MaxBackends; number++)
	{
		HoldInfoMark now = read_mark(number);

		if (marks[number].pid == pid || now.pid == pid)
			return now.changes != marks[number].changes;
	}
	return false;
}

/* How many locks have been taken with no room for their names. */
uint64
holdinfo_unshared(void)
{
	return pg_atomic_read_u64(&shared_infos->unshared);
}
