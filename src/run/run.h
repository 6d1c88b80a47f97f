/*
 * run.h
 *		dbcoord-run: run a command while holding a lock or the migration guard.
 *
 * Each file uses only those that come before it here.
 */
#ifndef DBCOORD_RUN_H
#define DBCOORD_RUN_H

#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include <libpq-fe.h>

#define lengthof(array) (sizeof(array) / sizeof((array)[0]))

#define NO_TIMEOUT (-1) /* as a length of time */
#define NEVER INT64_MAX /* as a deadline */
#define LOCK_LOST (-1)	/* as an exit status */
#define MAX_WITHIN 8
#define MAX_PERMITS 1024
#define FROM_KEYBOARD 0x80 /* added to a signal's number */

/* Lengths of time, in heartbeats.  heartbeat.c explains how they fit. */
#define SILENCE_BEATS 4 /* from the last proof of the lock to SIGTERM */
#define GRACE_BEATS 2	/* from SIGTERM to SIGKILL */
#define SERVER_BEATS 12 /* until the server gives up on a silent client */

/* In the rest of the program, "the lock" may be a permit or a guard too. */
typedef struct Options
{
	const char *dbname; /* a name or a connection string, or NULL */
	bool guard;
	const char *name; /* a guard's name, or scope:id */
	bool shared;
	const char *permits;			/* a number, or NULL for the lock itself */
	const char *every;				/* an interval, or NULL */
	const char *within[MAX_WITHIN]; /* the unused ones are NULL */
	int64_t timeout_ms;
	int64_t heartbeat_ms;
	bool quiet;
	const char *ddl_setting; /* to turn on for the command, or NULL */
	bool no_pacing;
	int check; /* 0, or as in the server: 1, and 2 for stock */
	FILE *report;
	char **command;
} Options;

typedef enum Edition
{
	UNPACED, /* the portable edition, or release 1.0 */
	EXTENSION_1_1,
	EXTENSION
} Edition;

/* posix.c */
extern int must(int result, const char *call);
extern int64_t now_ms(void);
extern int64_t deadline_after(int64_t timeout_ms);
extern void poll_until(struct pollfd *fds, int nfds, int64_t deadline);

/* linux.c */
extern void adopt_orphans(void);
extern void die_with_parent(void);
extern int open_signals(const sigset_t *set);
extern int read_signal(int signals);
extern void require_process_list(void);
extern pid_t signal_descendants(int signo);

/* report.c */
extern const char *result_field(const PGresult *result, int code);
extern bool failed_with(const PGresult *result, const char *sqlstate);
extern bool succeeded(const PGresult *result);
extern bool said_yes(const PGresult *result);
extern void report(const PGresult *result);
extern void hold_reports(bool hold);

/* connection.c */
extern PGconn *conn;
extern int64_t notice_patience_ms;
extern void connection_open(const Options *options, bool primary_only);
extern _Noreturn void connection_exit(int status);
extern void connection_send(const char *sql, const Options *parameters);
extern struct pollfd connection_pollfd(void);
extern PGresult *connection_receive(void);
extern PGresult *connection_await(int64_t timeout_ms);

/* session.c */
extern bool pooled;
extern Edition edition;
extern const char *schema; /* dbcoord's, quoted */
extern void session_open(const Options *options);
extern void session_configure(const Options *options, bool begin);
extern void session_swap(const Options *options);
extern void send_query(const Options *options, const char *format, ...)
	__attribute__((format(printf, 2, 3)));
extern PGresult *await_answer(const Options *options);
extern PGresult *checked(const Options *options, PGresult *result);
extern bool await_yes(const Options *options);
extern bool await_proof(const Options *options);
extern bool execute(const Options *options, const char *sql);

/* pacing.c */
extern void pacing_begin(const Options *options);
extern void pacing_export(const Options *options);
extern bool pacing_end(const Options *options, int *status);

/* lock.c */
extern void lock_acquire(const Options *options,
						 void (*begin)(const Options *));
extern void lock_send_check(const Options *options);
extern bool lock_release(const Options *options, int *status);

/* heartbeat.c */
extern void heartbeat_start(const Options *options);
extern const char *heartbeat_check(const Options *options);
extern int64_t heartbeat_due(const Options *options);
extern bool heartbeat_stop(const Options *options);

/* schedule.c */
extern void schedule_acquire(const Options *options);
extern bool schedule_settle(const Options *options, bool started);

/* command.c */
extern void exit_on_signals(void);
extern int run_command(const Options *options);

/* The kernel counts keepalives in seconds.  This rounds up. */
static inline int
beats_in_seconds(const Options *options, int beats)
{
	return (int) ((beats * options->heartbeat_ms + 999) / 1000);
}

#endif /* DBCOORD_RUN_H */
