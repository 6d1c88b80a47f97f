/*
 * stepaside.h
 *	  Waiting without holding up a concurrent index build.
 */
#ifndef DBCOORD_STEPASIDE_H
#define DBCOORD_STEPASIDE_H

#include "fmgr.h"

extern const char *stepaside_why_not(FunctionCallInfo fcinfo);
extern void stepaside_for_build(void);
extern void stepaside_begin(void);
extern void stepaside_end(void);

#endif /* DBCOORD_STEPASIDE_H */
