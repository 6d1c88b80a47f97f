/*
 * waitgraph.h
 *	  Who waits for whom, in the server's queues and outside them.
 */
#ifndef DBCOORD_WAITGRAPH_H
#define DBCOORD_WAITGRAPH_H

#include "nodes/bitmapset.h"
#include "nodes/pg_list.h"
#include "storage/lock.h"

/* Will this process's wait for this lock end without our doing? */
typedef bool (*WaitFilter)(int number, const LOCKTAG *tag, void *arg);

extern List *waitgraph_blockers(int number);
extern Bitmapset *waitgraph_reach(List *blockers);
extern bool waitgraph_leads_here(List *blockers);
extern bool waitgraph_leads_here_except(List *blockers, WaitFilter passing,
										void *arg);
extern bool waitgraph_may_lead_here(const LOCKTAG *except);

#endif /* DBCOORD_WAITGRAPH_H */
