/*
 * callsite.h
 *	  The shape of the statement that called us.
 */
#ifndef DBCOORD_CALLSITE_H
#define DBCOORD_CALLSITE_H

#include "fmgr.h"

extern bool callsite_is_bare(FunctionCallInfo fcinfo);
extern bool callsite_is_whole_transaction(FunctionCallInfo fcinfo);

#endif /* DBCOORD_CALLSITE_H */
