/*
 * online.h
 *	  Carrying out a statement's plan.
 */
#ifndef DBCOORD_DDL_ONLINE_H
#define DBCOORD_DDL_ONLINE_H

#include "plan/statement.h"

typedef enum OnlineResult
{
	NOT_RUN,
	RAN_ON_THE_SPOT,
	RAN_ONLINE /* or it would have, had its table been big */
} OnlineResult;

extern OnlineResult online_run(const UtilityCall *call, bool undoable,
							   const char **why);
extern int online_excused(void);
extern void online_excuse_since(int blocked_before);

#endif /* DBCOORD_DDL_ONLINE_H */
