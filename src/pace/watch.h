/*
 * watch.h
 *	  Measuring how long a paced transaction holds up others, and acting on it.
 */
#ifndef DBCOORD_PACE_WATCH_H
#define DBCOORD_PACE_WATCH_H

#include "base/duration.h"

/* What pacing is doing with the statement that runs. */
typedef enum Pacing
{
	PACING_NONE,
	PACING_RETRYABLE,	/* a try that can be rolled back */
	PACING_ONLY_TRY,	/* one that cannot */
	PACING_BACKING_OFF, /* it waits, though in no queue */
	PACING_CONCURRENT	/* it has committed a part, so no 55P03 may end it */
} Pacing;

typedef struct Stall
{
	Duration total;
	Duration while_waiting;
} Stall;

/* A statement, or a part of one. */
typedef struct Watched
{
	void (*run)(void *arg);
	const char *(*advise)(void *arg); /* how to do it online, or NULL */
	void *arg;
	uint64 text;  /* a hash of it, or 0 for a later part */
	bool changes; /* it is neither a SELECT nor a SET */
} Watched;

#define ADVICE_COMMIT_SOONER                                                   \
	"A transaction keeps its locks until it ends. Commit right after each change to a busy table, and do other work in a transaction of its own."

extern bool watch_is_on(void);
extern void watch_statement(const Watched *statement);
extern void watch_pause(void);
extern void watch_suspect(const char *table, Oid relid);

extern Duration watch_allowance(void);
extern void watch_set_pacing(Pacing now);
extern bool watch_forbids_waiting(void);
extern Stall watch_stall(void);
extern void watch_forgive(Stall before);

extern void watch_explain(ErrorData *error);
extern void watch_before_commit(void);
extern void watch_after_transaction(void);

#endif /* DBCOORD_PACE_WATCH_H */
