/*
 * runlog.h
 *	  What the connections of dbcoord-run's command have to tell it.
 */
#ifndef DBCOORD_RUNLOG_H
#define DBCOORD_RUNLOG_H

/* The first key of the advisory lock that tells coord_cover of a run. */
#define RUN_LOCK_CLASS 1684169586

extern void runlog_join(const char *name, void *extra);
extern bool runlog_write(const char *object);
extern void runlog_note_error(const ErrorData *error);
extern char *json_string(const char *text);

#endif /* DBCOORD_RUNLOG_H */
