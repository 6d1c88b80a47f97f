/*
 * wording.h
 *	  How paced DDL names tables, and says that it has timed out.
 */
#ifndef DBCOORD_PACE_WORDING_H
#define DBCOORD_PACE_WORDING_H

#include "core/report.h"

extern bool ddl_label_table(Label *label, Oid relid);
extern void ddl_label_text(Label *label, const char *text);
extern char *ddl_label_quoted(const Label *label);
extern void ddl_note_awaited(Contention *contention, const LockRef *lock);
extern Complaint ddl_timeout(const Contention *contention, const char *hint);

#define HINT_ALREADY_BLOCKS                                                    \
	"This transaction already blocks a table, and has held up its users for dbcoord.ddl_max_stall. Try again, change one table in each transaction, or begin with one LOCK TABLE for all of them."

#endif /* DBCOORD_PACE_WORDING_H */
