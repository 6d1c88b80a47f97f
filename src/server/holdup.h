/*
 * holdup.h
 *	  Who is waiting for this backend, as a signal handler can tell.
 */
#ifndef DBCOORD_HOLDUP_H
#define DBCOORD_HOLDUP_H

#include "base/duration.h"

typedef struct Holdup
{
	int waiters; /* for our tables or rows, or behind our request for a table */
	Oid table;	 /* that one of them wants, if we can tell */
	Duration longest; /* of their waits so far */
	bool on_table;	  /* one waits for a table that we hold */
	bool on_blocked;  /* one waits for a table that we hold against writers */
	bool on_request;  /* one waits behind our request */
	bool on_database; /* somebody else waits for our lock on the database */
} Holdup;

/* Does this process's wait not count? */
typedef bool (*HoldupExemption)(int number);

extern bool holdup_is_maintenance(int number);
extern Holdup holdup_sample(HoldupExemption exempt);

#endif /* DBCOORD_HOLDUP_H */
