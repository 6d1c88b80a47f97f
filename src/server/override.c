/*
 * override.c
 *	  Overriding a setting in a way that rollbacks do not undo.
 *
 * A session lock outlives ROLLBACK, and a SET does not.  To make a value last
 * as long as a lock, we write it to every place that the setting's value could
 * come back from: the current value, and each value that guc.c has stacked for
 * the end of a transaction, a savepoint or a function.
 *
 * What a place held before rides along in its "extra" pointer, which guc.c
 * moves and frees with the value and which these settings do not use.  However
 * the stack unwinds, the surviving value thus knows what lies under it.  A SET
 * by the user works as ever, and leaves a value with no such note; when the
 * override is cleared, that one gives way to the session's earlier value.
 *
 * Nothing here raises an ERROR, as overrides change while transactions end.
 */
#include "postgres.h"

#include "base/compat.h"
#include "server/override.h"

/* Should a server come to use "extra" for these settings, this finds out. */
#define NOTE_MAGIC 0xdbc00d11

typedef struct Note
{
	uint32 magic;
	Underlying under;
} Note;

static struct config_generic *
setting_of(Override *override)
{
	if (override->setting == NULL)
		override->setting = find_setting(override->name);
	return override->setting;
}

int
override_current(Override *override)
{
	struct config_generic *setting = setting_of(override);

	if (setting->vartype == PGC_BOOL)
		return *bool_setting(setting)->variable;
	return *int_setting(setting)->variable;
}

static int
reset_value(struct config_generic *setting)
{
	if (setting->vartype == PGC_BOOL)
		return bool_setting(setting)->reset_val;
	return int_setting(setting)->reset_val;
}

static int
read_place(const Override *override, const config_var_value *place)
{
	return override->setting->vartype == PGC_BOOL ? place->val.boolval
												  : place->val.intval;
}

static void
write_place(const Override *override, config_var_value *place, int value)
{
	if (override->setting->vartype == PGC_BOOL)
		place->val.boolval = value != 0;
	else
		place->val.intval = value;
}

/* The value that a rollback of the whole transaction would leave. */
int
override_committed(Override *override)
{
	const GucStack *level = setting_of(override)->stack;

	if (level == NULL)
		return override_current(override);
	while (level->prev != NULL)
		level = level->prev;
	return read_place(override, &level->prior);
}

/* What lies under a value, which may or may not carry a note. */
static Underlying
underlying(const Override *override, const Note *note, int value,
		   GucSource source)
{
	if (note != NULL && note->magic != NOTE_MAGIC)
		ereport(
			FATAL, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			errmsg(
				"this server keeps data with the setting \"%s\" that dbcoord does not know",
				override->name));
	if (note != NULL)
		return note->under;
	if (override->active)
		return override->earlier;
	return (Underlying){source == PGC_S_SESSION, value};
}

static Underlying
under_current(Override *override)
{
	int value = override_current(override);

	return underlying(override, override->setting->extra, value,
					  override->setting->source);
}

static Underlying
under_prior(const Override *override, const GucStack *level)
{
	return underlying(override, level->prior.extra,
					  read_place(override, &level->prior), level->source);
}

static Underlying
under_masked(const Override *override, const GucStack *level)
{
	return underlying(override, level->masked.extra,
					  read_place(override, &level->masked), PGC_S_SESSION);
}

/* What the session would be left with if the transaction committed now. */
static Underlying
under_session(Override *override)
{
	Underlying result = under_current(override);

	for (GucStack *level = override->setting->stack;
		 level != NULL && level->state != GUC_SET; level = level->prev)
	{
		if (level->state == GUC_SET_LOCAL)
			return under_masked(override, level);
		result = under_prior(override, level);
	}
	return result;
}

static void
attach_note(void **extra, Underlying under)
{
	if (*extra != NULL)
		return;
	*extra = guc_extra_alloc(sizeof(Note));
	if (*extra == NULL)
		ereport(FATAL, errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory"));
	*(Note *) *extra = (Note){NOTE_MAGIC, under};
}

/* guc.c shares one note among the places that it copies a value to. */
static void
detach_note(const struct config_generic *setting, void **extra)
{
	void *note = *extra;

	*extra = NULL;
	if (note == NULL || note == setting->extra)
		return;
	for (GucStack *level = setting->stack; level != NULL; level = level->prev)
	{
		if (note == level->prior.extra || note == level->masked.extra)
			return;
	}
	guc_extra_free(note);
}

/*
 * Change the current value through guc.c, which runs the assign hook, without
 * changing which place will survive the transaction.  It drops the note.
 */
static void
assign(const Override *override, Underlying to)
{
	const GucStack *top = override->setting->stack;
	char value[16];

	snprintf(value, sizeof(value), "%d", to.value);
	(void) set_config_option(override->name, to.is_set ? value : NULL,
							 PGC_USERSET, PGC_S_SESSION,
							 top != NULL && top->state == GUC_SET
								 ? GUC_ACTION_SET
								 : GUC_ACTION_LOCAL,
							 true, WARNING, false);
}

/* Put a value in force, over any SET that came before. */
void
override_set(Override *override, int value, int after_reset)
{
	Underlying under = under_current(override);
	struct config_generic *setting = override->setting;

	if (!override->active)
		override->earlier = under_session(override);

	assign(override, (Underlying){true, value});
	attach_note(&setting->extra, under);

	for (GucStack *level = setting->stack; level != NULL; level = level->prev)
	{
		attach_note(&level->prior.extra, under_prior(override, level));
		write_place(override, &level->prior, value);
		level->source = PGC_S_SESSION;
		if (level->state == GUC_SET_LOCAL)
		{
			attach_note(&level->masked.extra, under_masked(override, level));
			write_place(override, &level->masked, value);
		}
	}

	override->after_reset = after_reset;
	override->active = true;
}

/*
 * Call before and after each statement.  After a RESET the override applies
 * again, and after a rollback the session's earlier value may be another.
 */
void
override_refresh(Override *override)
{
	struct config_generic *setting = override->setting;

	if (!override->active)
		return;

	if (setting->source != PGC_S_SESSION)
	{
		assign(override, (Underlying){true, override->after_reset});
		attach_note(&setting->extra, override->earlier);
	}
	else
		override->earlier = under_session(override);
}

/* The user has reset everything, so no earlier SET is to come back. */
void
override_forget_earlier(Override *override)
{
	override->earlier.is_set = false;
}

static void
uncover(const Override *override, config_var_value *place, Underlying under)
{
	write_place(override, place,
				under.is_set ? under.value : reset_value(override->setting));
	detach_note(override->setting, &place->extra);
}

void
override_clear(Override *override)
{
	struct config_generic *setting = override->setting;

	if (!override->active)
		return;

	assign(override, under_current(override));

	for (GucStack *level = setting->stack; level != NULL; level = level->prev)
	{
		Underlying under = under_prior(override, level);

		uncover(override, &level->prior, under);
		level->source = under.is_set ? PGC_S_SESSION : setting->reset_source;
		if (level->state == GUC_SET_LOCAL)
			uncover(override, &level->masked, under_masked(override, level));
	}

	override->active = false;
}

/* Was a setting given as a connection option?  It need not be defined yet. */
bool
setting_is_from_client(const char *name)
{
	return GetConfigOption(name, true, false) != NULL &&
		   find_setting(name)->reset_source == PGC_S_CLIENT;
}
