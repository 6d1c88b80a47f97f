/*
 * alarm.h
 *	  Interrupting our own lock wait without swallowing a cancel.
 */
#ifndef DBCOORD_ALARM_H
#define DBCOORD_ALARM_H

#include <signal.h>

#include "base/duration.h"

#define ALARM_RING 0

/*
 * Decides, in a signal handler, whether an alarm that is due shall ring.
 * Returns ALARM_RING, or the time at which to ask again.
 */
typedef TimestampTz (*AlarmCheck)(void *arg, TimestampTz now);

typedef struct Alarm
{
	AlarmCheck check; /* NULL to ring when due */
	void *arg;
	struct Alarm *outer;

	/* Changed by the timer's handler: */
	volatile TimestampTz due;
	volatile sig_atomic_t cancels_before;
	volatile sig_atomic_t rang;
	volatile sig_atomic_t raised; /* a ring has become an error */
} Alarm;

extern void alarm_start(Alarm *alarm, TimestampTz due, AlarmCheck check,
						void *arg);
extern bool alarm_stop(Alarm *alarm);
extern bool alarm_catch(Alarm *alarm);
extern bool alarm_run(AlarmCheck check, void (*work)(void *arg), void *arg);

#endif /* DBCOORD_ALARM_H */
