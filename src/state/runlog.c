/*
 * runlog.c
 *	  What the connections of dbcoord-run's command have to tell it.
 *
 * A run has a file, with a JSON object on each line, which no rollback undoes.
 * dbcoord-run's backend makes it, reads it and removes it.  The command's backends
 * find its name in dbcoord.run: the database, the Check, the first OID of a new
 * relation, and a random number.  coord_run_report makes sense of the lines.
 *
 * Locking: none.  Each line is appended by one write.
 */
#include "postgres.h"

#include <fcntl.h>
#include <unistd.h>

#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/memutils.h"

#include "base/args.h"
#include "base/compat.h"
#include "state/config.h"
#include "state/runlog.h"

/* The server empties the first when it starts. */
#define TEMPORARY "base/pgsql_tmp"
#define DIRECTORY TEMPORARY "/pgsql_tmp_dbcoord"

/* The run that this backend is part of: */
static char joined[NAMEDATALEN];
static Oid home;
static Oid first_new;
static List *filled;

/* The run that it has opened: */
static char own_path[MAXPGPATH];

char *
json_string(const char *text)
{
	StringInfo json = makeStringInfo();

	if (text == NULL)
		return "null";
	escape_json(json, text);
	return json->data;
}

/* Raises no error, and leaves the reason for a failure in errno. */
static bool
append(const char *name, const char *object)
{
	char *line = psprintf("%s\n", object);
	int file = BasicOpenFile(psprintf(DIRECTORY "/%s", name),
							 O_WRONLY | O_APPEND | PG_BINARY);
	bool written;

	if (file < 0)
		return false;
	errno = ENOSPC;
	written = write(file, line, strlen(line)) == (ssize_t) strlen(line);
	close(file);
	return written;
}

/* A check that has lost a line must not pass.  One that has ended needs none. */
void
runlog_must_write(const char *object)
{
	if (!append(joined, object) && errno != ENOENT)
		ereport(ERROR, errcode_for_file_access(),
				errmsg("could not write to the log of dbcoord-run: %m"));
}

/* The assign hook of dbcoord.run.  The name of a run that has ended does nothing. */
void
runlog_join(const char *name, void *extra)
{
	int check;

	joined[0] = '\0';
	config_check = CHECK_NONE;
	if (MyBackendType == B_BACKEND &&
		name[strspn(name, "0123456789-")] == '\0' &&
		sscanf(name, "%u-%d-%u", &home, &check, &first_new) == 3 && /* NOLINT */
		strcmp(application_name, "dbcoord-run") != 0 &&
		append(name, runlog_is_home() ? "{\"joined\": true}" : "{}"))
	{
		strlcpy(joined, name, sizeof(joined));
		config_check = check;
	}
}

bool
runlog_is_home(void)
{
	return home == MyDatabaseId;
}

/* Has the checked command made it?  Once OIDs have wrapped around, we say no. */
bool
runlog_is_new(Oid relid)
{
	return config_check != CHECK_NONE && relid >= first_new;
}

/* Is it new, but has its rows from a table that may be big? */
bool
runlog_is_filled(Oid relid)
{
	return list_member_oid(filled, relid);
}

void
runlog_note_filled(Oid relid)
{
	MemoryContext context = MemoryContextSwitchTo(TopMemoryContext);

	if (runlog_is_new(relid))
		filled = list_append_unique_oid(filled, relid);
	MemoryContextSwitchTo(context);
}

/* dbcoord-run can wait only for the jobs of its own database. */
void
runlog_note_job(void)
{
	if (joined[0] != '\0' && !runlog_is_home() && config_held_guard == 0)
		runlog_must_write("{\"job_elsewhere\": true}");
}

/* Some tools print no error, so dbcoord-run prints those that we have caused. */
void
runlog_note_error(const ErrorData *error)
{
	if (joined[0] == '\0' || error->elevel < ERROR)
		return;
	if (error->constraint_name != NULL
			? strncmp(error->constraint_name, "coord_ddl", 9) == 0
			: error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE)
		(void) append(joined,
					  psprintf("{\"error\": %s, \"detail\": %s, \"hint\": %s}",
							   json_string(error->message),
							   json_string(error->detail),
							   json_string(error->hint)));
}

static void
remove_own(int code, Datum arg)
{
	if (own_path[0] != '\0')
		(void) unlink(own_path);
}

PG_FUNCTION_INFO_V1(dbcoord_run_open);
Datum
dbcoord_run_open(PG_FUNCTION_ARGS)
{
	uint64 secret;
	char *name;

	arg_require(fcinfo, 0, "mode");
	arg_require(fcinfo, 1, "first_new");
	if (!pg_strong_random(&secret, sizeof(secret)))
		elog(ERROR, "could not generate a random number");
	name = psprintf("%u-%d-%u-" UINT64_FORMAT, MyDatabaseId, PG_GETARG_INT32(0),
					PG_GETARG_OID(1), secret);

	if (own_path[0] == '\0')
		on_proc_exit(remove_own, 0);
	remove_own(0, 0);
	snprintf(own_path, sizeof(own_path), DIRECTORY "/%s", name);
	PathNameCreateTemporaryDir(TEMPORARY, DIRECTORY);
	FileClose(PathNameCreateTemporaryFile(own_path, true));
	PG_RETURN_TEXT_P(cstring_to_text(name));
}

/* Returns the lines. */
PG_FUNCTION_INFO_V1(dbcoord_run_close);
Datum
dbcoord_run_close(PG_FUNCTION_ARGS)
{
	FILE *file = AllocateFile(own_path, PG_BINARY_R);
	StringInfo lines = makeStringInfo();
	char block[BLCKSZ];
	size_t length;

	while (file != NULL && (length = fread(block, 1, sizeof(block), file)) > 0)
		appendBinaryStringInfo(lines, block, (int) length);
	if (file == NULL || ferror(file))
		ereport(ERROR, errcode_for_file_access(),
				errmsg("could not read the log of this connection's run: %m"));
	FreeFile(file);
	remove_own(0, 0);
	(void) pg_verifymbstr(lines->data, lines->len, false);
	PG_RETURN_TEXT_P(cstring_to_text(lines->data));
}

/* Tell this database's runs of DDL that may be their command's, unless they saw it. */
PG_FUNCTION_INFO_V1(dbcoord_run_note);
Datum
dbcoord_run_note(PG_FUNCTION_ARGS)
{
	DIR *directory = AllocateDir(DIRECTORY);
	const struct dirent *entry;
	bool loaded = PG_GETARG_BOOL(1); /* when the statement began */
	char *object;

	arg_require(fcinfo, 0, "tag");
	config_require();
	object = psprintf(
		"{\"unseen\": %s, \"paced\": %d, \"role\": %s, \"application\": %s, \"since\": \"%s\"}",
		json_string(text_to_cstring(PG_GETARG_TEXT_PP(0))),
		loaded && pacing_is_on(),
		json_string(GetUserNameFromId(GetSessionUserId(), false)),
		json_string(application_name),
		JsonEncodeDateTime(NULL, TimestampTzGetDatum(MyStartTimestamp),
						   TIMESTAMPTZOID, NULL));
	while (directory != NULL && (entry = ReadDir(directory, DIRECTORY)) != NULL)
	{
		if (MyBackendType == B_BACKEND &&
			atooid(entry->d_name) == MyDatabaseId &&
			!(loaded && strcmp(entry->d_name, joined) == 0))
			(void) append(entry->d_name, object);
	}
	FreeDir(directory);
	PG_RETURN_BOOL(true);
}
