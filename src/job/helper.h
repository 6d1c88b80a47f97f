/*
 * helper.h
 *	  A worker that commits what a migration's open transaction cannot.
 */
#ifndef DBCOORD_JOB_HELPER_H
#define DBCOORD_JOB_HELPER_H

#include "storage/dsm.h"

#include "job/store.h"

/* For the migration: */
extern bool helper_start(void);
extern bool helper_is_started(void);
extern void helper_list(const Job *job);
extern Oid helper_create(const Job *job, const char *definition, Oid tablespace,
						 const char *predicate, bool ready);
extern void helper_set_ready(Oid index);
extern void helper_rest(void);
extern void helper_withdraw_since(SubTransactionId aborted);
extern void helper_after_transaction(void);

/* For the worker: */
extern bool helper_attach(dsm_handle handle);
extern void helper_serve(void);

#endif /* DBCOORD_JOB_HELPER_H */
