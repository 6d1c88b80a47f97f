/*
 * wording.c
 *	  How paced DDL names tables, and says that it has timed out.
 */
#include "postgres.h"

#include "storage/lmgr.h"
#include "utils/lsyscache.h"

#include "pace/wording.h"

void
ddl_label_text(Label *label, const char *text)
{
	label_set(label, &(LockName){utf8_from_cstring(SCOPE_DDL),
								 utf8_from_server_cstring(text)});
}

/* Leaves the label alone if there is no such table. */
bool
ddl_label_table(Label *label, Oid relid)
{
	const char *name = get_rel_name(relid);

	if (name != NULL)
		ddl_label_text(label,
					   psprintf("%s.%s",
								get_namespace_name(get_rel_namespace(relid)),
								name));
	return name != NULL;
}

char *
ddl_label_quoted(const Label *label)
{
	return id_quoted(utf8_from_cstring(label->id));
}

/* Record a wait: for a table by its name, and else in the server's words. */
void
ddl_note_awaited(Contention *contention, const LockRef *lock)
{
	Label label;

	if (lock->tag.locktag_type != LOCKTAG_RELATION ||
		!ddl_label_table(&label, lock->tag.locktag_field2))
	{
		StringInfo description = makeStringInfo();

		DescribeLockTag(description, &lock->tag);
		ddl_label_text(&label, description->data);
	}
	contention_blocked(contention, lock,
					   &(LockName){utf8_from_cstring(label.scope),
								   utf8_from_cstring(label.id)});
	contention_wait(contention, -1);
}

Complaint
ddl_timeout(const Contention *contention, const char *hint)
{
	const Waiter *waiter = &contention->waiter;
	char *subject =
		psprintf("%s on %s", GetLockmodeName(DEFAULT_LOCKMETHOD, waiter->mode),
				 ddl_label_quoted(&waiter->label));

	return word_refusal(contention, OUTCOME_TIMEOUT,
						(Refusal){"get", subject, contention->duration, "It",
								  hint, "coord_ddl_timeout"});
}
