/*
 * waitgraph.h
 *	  Who waits for whom, in the server's queues and outside them.
 */
#ifndef DBCOORD_WAITGRAPH_H
#define DBCOORD_WAITGRAPH_H

#include "nodes/bitmapset.h"
#include "nodes/pg_list.h"

extern List *waitgraph_blockers(int number);
extern Bitmapset *waitgraph_reach(List *blockers);
extern bool waitgraph_leads_here(List *blockers);

#endif /* DBCOORD_WAITGRAPH_H */
