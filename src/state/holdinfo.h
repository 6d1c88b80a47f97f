/*
 * holdinfo.h
 *	  The names and times of each backend's locks, in shared memory.
 */
#ifndef DBCOORD_HOLDINFO_H
#define DBCOORD_HOLDINFO_H

#include "base/duration.h"
#include "base/key.h"
#include "server/shmem.h"

/* One lock of one backend, in one mode, at one level. */
typedef struct HoldInfo
{
	uint32 version; /* odd while the owner changes the rest */
	int pid;		/* 0 if unused */
	LOCKTAG tag;
	LOCKMODE mode;
	Oid role;
	int64 count; /* 0 just before a grant */
	TimestampTz since;
	bool session;
	bool named; /* asked for by name, not taken along with another */
	Label label;
	struct OwnPage *page; /* meaningful only to the owner */
} HoldInfo;

/* How often each backend had changed its infos at one time. */
typedef struct HoldInfoMark HoldInfoMark;

extern const SharedPart holdinfo_part;

extern HoldInfo *holdinfo_add(const LOCKTAG *tag, LOCKMODE mode, bool session,
							  const LockName *name);
extern void holdinfo_update(HoldInfo *info, int64 count, bool named,
							TimestampTz since);
extern void holdinfo_rename(HoldInfo *info, const LockName *name);
extern void holdinfo_remove(HoldInfo *info);

extern HoldInfo *holdinfo_read(int *count);
extern bool holdinfo_find(int pid, const LOCKTAG *tag, LOCKMASK modes,
						  HoldInfo *result);
extern HoldInfoMark *holdinfo_mark(void);
extern bool holdinfo_changed_since(const HoldInfoMark *marks, int pid);
extern uint64 holdinfo_unshared(void);

#endif /* DBCOORD_HOLDINFO_H */
