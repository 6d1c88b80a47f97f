/*
 * run.h
 *		dbcoord-run: run a command while holding a lock or the migration guard.
 */
#ifndef DBCOORD_RUN_H
#define DBCOORD_RUN_H

#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#include <libpq-fe.h>

#define lengthof(array) (sizeof(array) / sizeof((array)[0]))

#define NO_TIMEOUT (-1)
#define MAX_WITHIN 8

typedef struct Options
{
	const char *dbname; /* a name or a connection string, or NULL */
	const char *guard;	/* exactly one of guard and lock is set */
	const char *lock;	/* scope:id */
	bool shared;
	const char *within[MAX_WITHIN]; /* the unused ones are NULL */
	int64_t timeout_ms;
	bool quiet;
	char **command;
} Options;

/* session.c */
extern void session_acquire(const Options *options);
extern int session_socket(void);
extern bool session_is_alive(void);
extern void session_report_notices(void);
extern bool session_release(const Options *options);

/* command.c */
extern void exit_on_signals(void);
extern int run_command(char **command, bool *lock_lost);

static inline int64_t
now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (int64_t) now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

#endif /* DBCOORD_RUN_H */
