/*
 * advice.h
 *	  The online way to do a statement.
 */
#ifndef DBCOORD_PLAN_ADVICE_H
#define DBCOORD_PLAN_ADVICE_H

#include "nodes/nodes.h"

extern const char *advice_for(const Node *node, const char *why);

#endif /* DBCOORD_PLAN_ADVICE_H */
