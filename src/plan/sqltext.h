/*
 * sqltext.h
 *	  Cutting pieces out of a statement's text.
 */
#ifndef DBCOORD_PLAN_SQLTEXT_H
#define DBCOORD_PLAN_SQLTEXT_H

extern const char *sql_find(const char *text, const char *word);
extern const char *sql_skip(const char *text, int tokens);
extern char *sql_cut(const char *from, const char *to);
extern char *sql_rename(const char *text, const char *old, const char *new);
extern char *sql_quote(const char *text);

#endif /* DBCOORD_PLAN_SQLTEXT_H */
