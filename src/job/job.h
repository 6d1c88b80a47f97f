/*
 * job.h
 *	  From a job to its table and its object, and back.
 */
#ifndef DBCOORD_JOB_JOB_H
#define DBCOORD_JOB_JOB_H

#include "catalog/dependency.h"

#include "job/kind.h"
#include "server/relation.h"

#define JOB_PLACE                                                              \
	(COLUMN_BIT(JOB_ORIGIN) | COLUMN_BIT(JOB_RELID) | COLUMN_BIT(JOB_OBJECT) | \
	 COLUMN_BIT(JOB_XID))

extern Job *job_new(const JobKind *kind, Oid table, Oid object);
extern void job_queue(Job *job);
extern void job_end(Relation store, const Job *job);
extern void job_pin_index(Oid index, DependencyType type);
extern uint32 job_describe(Job *job);
extern Identity job_become_owner(const Job *job);

extern bool job_is_at_origin(const Job *job);
extern void job_find_table(Job *job);
extern Finding job_find(Job *job);
extern List *jobs_find_all(void);

extern bool job_is_in_transaction(const Job *job);
extern const Job *job_leader(const Job *job, List *jobs);
extern bool job_is_due(const Job *job, List *jobs);
extern LOCKTAG job_lock_tag(const Job *job);
extern char *job_quoted(const Job *job);

extern void jobs_note_own(void);
extern bool jobs_have_own(void);
extern bool job_is_own(const Job *job);
extern void jobs_forget_own(List *remaining);

#endif /* DBCOORD_JOB_JOB_H */
