/*
 * worker.h
 *	  The background workers, and when one is started.
 */
#ifndef DBCOORD_JOB_WORKER_H
#define DBCOORD_JOB_WORKER_H

#include "postmaster/bgworker.h"
#include "storage/dsm.h"

extern bool am_job_worker;

extern bool worker_start(uint64 after_xid, dsm_handle mailbox,
						 BackgroundWorkerHandle **handle);
extern bool worker_engage(void);
extern void worker_answer_for(Oid table);
extern void worker_add(void);
extern void worker_after_transaction(void);
extern void jobs_resume(bool warn);

#endif /* DBCOORD_JOB_WORKER_H */
