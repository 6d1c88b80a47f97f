/*
 * process.c
 *	  The server's processes, and signals to them.
 */
#include "postgres.h"

#include <signal.h>

#include "access/twophase.h"
#include "catalog/pg_authid.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/ipc.h"
#include "storage/procarray.h"
#include "utils/fmgroids.h"

#include "base/compat.h"
#include "server/process.h"

/* A worker may be held up by DROP DATABASE, which waits 5 s for its leader. */
#define GROUP_PATIENCE (2000 * MSEC)

int
my_proc_number(void)
{
	return (int) (MyProc - ProcGlobal->allProcs);
}

int
proc_count(void)
{
	return (int) ProcGlobal->allProcCount + max_prepared_xacts;
}

/* -1 if there is no such backend. */
int
proc_number_of(int pid)
{
	PGPROC *proc = BackendPidGetProc(pid);

	return proc != NULL ? (int) (proc - ProcGlobal->allProcs) : -1;
}

Oid
proc_database(int number)
{
	return ProcGlobal->allProcs[number].databaseId;
}

/* End a process's proc_sleep. */
void
proc_wake(int number)
{
	SetLatch(&ProcGlobal->allProcs[number].procLatch);
}

/* Sleep for at most that long.  Any signal may end it sooner. */
void
proc_sleep(Duration duration)
{
	(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
					 (long) ceil(duration_to_ms(duration)), PG_WAIT_EXTENSION);
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
}

/*
 * Would pg_terminate_backend let the current role end this backend?  That
 * function reads the catalogs, so it cannot be called while a lock is frozen.
 */
bool
proc_may_terminate(int number)
{
	Oid role = ProcGlobal->allProcs[number].roleId;

	return superuser() ||
		   (may_execute(F_PG_TERMINATE_BACKEND, GetUserId()) &&
			OidIsValid(role) && !superuser_arg(role) &&
			(has_privs_of_role(GetUserId(), role) ||
			 has_privs_of_role(GetUserId(), ROLE_PG_SIGNAL_BACKEND)));
}

/* As pg_terminate_backend would, with the programs that the backend has started. */
void
proc_terminate(int pid)
{
	kill(-pid, SIGTERM);
}

/* Safe in a signal handler. */
void
terminate_self(void)
{
	kill(MyProcPid, SIGTERM);
}

/* The pid of a worker in our lock group.  If there is none, 0, and none can join. */
static int
try_to_dissolve_group(void)
{
	LWLock *lock = LockHashPartitionLockByProc(MyProc);
	PGPROC *last;
	int pid = 0;

	LWLockAcquire(lock, LW_EXCLUSIVE);
	last = dlist_tail_element(PGPROC, lockGroupLink, &MyProc->lockGroupMembers);
	if (last != MyProc)
		pid = last->pid;
	else
	{
		dlist_delete(&MyProc->lockGroupLink);
		MyProc->lockGroupLeader = NULL;
	}
	LWLockRelease(lock);
	return pid;
}

/*
 * A leader must exit last, as in a parallel query.  Servers older than August 2026
 * lose the PGPROC of a worker that outlives it, and soon can start no worker at all.
 */
static void
outlive_group(int code, Datum arg)
{
	Instant deadline = deadline_after(GROUP_PATIENCE);
	int pid;

	while ((pid = try_to_dissolve_group()) != 0)
	{
		if (time_until(deadline) == 0)
			proc_terminate(pid);
		proc_sleep(2 * MSEC);
	}
}

/* Our locks then no longer conflict with those of a process that joins us. */
void
proc_lead_group(void)
{
	static bool leads = false;

	BecomeLockGroupLeader();
	if (!leads)
		on_shmem_exit(outlive_group, 0);
	leads = true;
}

/* For a worker that has no lock yet.  It stays in the group until it exits. */
bool
proc_join_group(int number, int pid)
{
	return BecomeLockGroupMember(&ProcGlobal->allProcs[number], pid);
}

/* Let this role and pg_signal_backend cancel this worker.  It gains no rights. */
void
proc_answer_to(Oid role)
{
	MyProc->roleId = role;
}

/* The process that this one works for: the leader of its lock group, or itself. */
int
proc_leader_of(int pid)
{
	PGPROC *proc = BackendPidGetProc(pid);
	PGPROC *leader = proc != NULL ? proc->lockGroupLeader : NULL;

	return leader != NULL ? leader->pid : pid;
}

void
proc_cancel(int pid)
{
	kill(pid, SIGINT);
}
