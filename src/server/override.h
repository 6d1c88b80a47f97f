/*
 * override.h
 *	  Overriding a setting in a way that rollbacks do not undo.
 */
#ifndef DBCOORD_OVERRIDE_H
#define DBCOORD_OVERRIDE_H

/* What a setting would be without the override. */
typedef struct Underlying
{
	bool is_set; /* by SET; else it follows the configuration */
	int value;
} Underlying;

/* For an integer or boolean setting.  Only the name needs initializing. */
typedef struct Override
{
	const char *name;
	struct config_generic *setting;
	bool active;
	int after_reset;	/* the value that RESET gives */
	Underlying earlier; /* the session's value from before the override */
} Override;

extern int override_current(Override *override);
extern int override_committed(Override *override);
extern void override_set(Override *override, int value, int after_reset);
extern void override_refresh(Override *override);
extern void override_forget_earlier(Override *override);
extern void override_clear(Override *override);

extern bool setting_is_from_client(const char *name);

#endif /* DBCOORD_OVERRIDE_H */
