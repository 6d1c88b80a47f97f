/*
 * runlog.h
 *	  What the connections of dbcoord-run's command have to tell it.
 */
#ifndef DBCOORD_RUNLOG_H
#define DBCOORD_RUNLOG_H

/* The first key of the advisory lock that tells coord_cover of a run. */
#define RUN_LOCK_CLASS 1684169586

extern void runlog_join(const char *name, void *extra);
extern void runlog_must_write(const char *object);
extern void runlog_note_job(void);
extern void runlog_note_error(const ErrorData *error);
extern char *json_string(const char *text);

/* For a check: */
extern bool runlog_is_home(void);
extern bool runlog_is_new(Oid relid);
extern bool runlog_is_filled(Oid relid);
extern void runlog_note_filled(Oid relid);

#endif /* DBCOORD_RUNLOG_H */
