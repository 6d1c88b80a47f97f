/*
 * settings.h
 *	  The settings that a connection has while it holds a migration guard.
 */
#ifndef DBCOORD_GUARD_SETTINGS_H
#define DBCOORD_GUARD_SETTINGS_H

#include "core/holds.h"

/* One taking of a guard. */
typedef struct GuardTerms
{
	LOCKTAG tag;
	bool session;
	int lock_timeout; /* ms */
	int statement_timeout;
} GuardTerms;

extern void guard_settings_reserve(void);
extern void guard_settings_apply(const GuardTerms *terms);
extern void guard_settings_follow(void);
extern void guard_settings_after_transaction(void);
extern void guard_settings_refresh(void);
extern void guard_settings_after_reset_all(void);

#endif /* DBCOORD_GUARD_SETTINGS_H */
