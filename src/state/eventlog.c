/*
 * eventlog.c
 *	  Events in the server's log, which outlives a restart.
 *
 * A line has one JSON object, with the columns of coord_events for its keys.  So
 * SQL can read it back, and no name can forge a line.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "utils/json.h"

#include "base/compat.h"
#include "state/config.h"
#include "state/eventlog.h"

/* The timeout of a guard or of DDL is part of their history too. */
static int
groups_of(const Event *event)
{
	int groups = event_kinds[event->kind].log_group;

	if (groups != 0 && strcmp(event->label.scope, SCOPE_GUARD) == 0)
		groups |= LOG_GROUP_GUARD;
	if (groups != 0 && strcmp(event->label.scope, SCOPE_DDL) == 0)
		groups |= LOG_GROUP_DDL;
	return groups;
}

/* The name is cached, as it cannot be looked up while a transaction ends. */
static const char *
database_name(void)
{
	static char name[NAMEDATALEN];

	if (name[0] == '\0' && IsTransactionState())
		strlcpy(name, get_database_name(MyDatabaseId), sizeof(name));
	return name;
}

static void
append_string(StringInfo line, const char *key, const char *value)
{
	appendStringInfo(line, ", \"%s\": ", key);
	escape_json(line, value);
}

static void
append_blockers(StringInfo line, const Event *event)
{
	for (int i = 0; i < event->nblockers; i++)
		appendStringInfo(line, i == 0 ? ", \"blocked_by\": [%d" : ", %d",
						 event->blockers[i]);
	appendStringInfoChar(line, ']');
	if (event->blockers[0] != 0)
		append_string(line, "blocker_application_name",
					  event->blocker_application);
}

/*
 * This can run after the commit record, where an error is a PANIC.  So it serves
 * no cancel, and sends nothing to the client, whose encoding may lack a name.
 */
void
eventlog_write(const Event *event)
{
	StringInfoData line;

	if ((groups_of(event) & config_log_groups) == 0)
		return;

	HOLD_INTERRUPTS();
	initStringInfo(&line);
	appendStringInfo(&line, "{\"event\": \"%s\"",
					 event_kinds[event->kind].name);
	if (database_name()[0] != '\0')
		append_string(&line, "datname", database_name());
	append_string(&line, "scope", utf8_to_server(event->label.scope));
	append_string(&line, "id", utf8_to_server(event->label.id));
	appendStringInfo(&line, ", \"pid\": %d", event->pid);
	append_string(&line, "application_name", event->application);
	if (event->nblockers > 0)
		append_blockers(&line, event);
	appendStringInfo(&line, ", \"duration\": %.3f",
					 duration_to_ms(event->duration));
	if (event->detail[0] != '\0')
		append_string(&line, "detail", utf8_to_server(event->detail));

	ereport(LOG_SERVER_ONLY, errmsg_internal("dbcoord event: %s}", line.data),
			errhidestmt(true), errhidecontext(true));
	pfree(line.data);
	RESUME_INTERRUPTS();
}
