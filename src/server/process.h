/*
 * process.h
 *	  The server's processes, and signals to them.
 */
#ifndef DBCOORD_PROCESS_H
#define DBCOORD_PROCESS_H

#include "base/duration.h"

/*
 * A process's number is its index among the server's PGPROCs.  Backends come
 * first, below MaxBackends, and the stand-ins of prepared transactions last.
 */
extern int my_proc_number(void);
extern int proc_count(void);
extern int proc_number_of(int pid);
extern Oid proc_database(int number);
extern void proc_wake(int number);
extern bool proc_may_terminate(int number);
extern void proc_terminate(int pid);

extern void proc_lead_group(void);
extern bool proc_join_group(int number, int pid);
extern void proc_answer_to(Oid role);
extern int proc_leader_of(int pid);
extern void proc_cancel(int pid);
extern void proc_sleep(Duration duration);
extern void terminate_self(void);

#endif /* DBCOORD_PROCESS_H */
