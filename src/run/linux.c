/*
 * linux.c
 *		All that dbcoord-run needs of Linux: prctl, signalfd and /proc.
 *
 * POSIX has no way to find a process's descendants, so on other systems the
 * Makefile leaves the program out.
 */
#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sysexits.h>
#include <unistd.h>

#include "run.h"

/* A descendant whose parent exits becomes our child, and not init's. */
void
adopt_orphans(void)
{
	must(prctl(PR_SET_CHILD_SUBREAPER, 1), "prctl");
}

void
die_with_parent(void)
{
	prctl(PR_SET_PDEATHSIG, SIGKILL);
}

/*
 * Returns a descriptor that is readable while one of these blocked signals is
 * pending.  After a fork, each process reads its own signals from it.
 */
int
open_signals(const sigset_t *set)
{
	return must(signalfd(-1, set, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd");
}

/* Returns 0 if none is pending. */
int
read_signal(int signals)
{
	struct signalfd_siginfo info;

	if (read(signals, &info, sizeof(info)) <= 0)
		return 0;
	if (info.ssi_code == SI_KERNEL &&
		(info.ssi_signo == SIGINT || info.ssi_signo == SIGQUIT))
		info.ssi_signo |= FROM_KEYBOARD;
	return (int) info.ssi_signo;
}

/* Returns 0 if the process is gone. */
static pid_t
parent_of(pid_t pid)
{
	char buffer[256];
	const char *name_end;
	ssize_t length;
	int fd;

	snprintf(buffer, sizeof(buffer), "/proc/%d/stat", pid);
	if ((fd = open(buffer, O_RDONLY)) < 0)
		return 0;
	length = read(fd, buffer, sizeof(buffer) - 1);
	close(fd);
	buffer[length > 0 ? length : 0] = '\0';

	/* The file has "pid (name) S ppid ...", and the name may hold anything. */
	name_end = strrchr(buffer, ')');
	return name_end ? atoi(name_end + strlen(") S ")) : 0;
}

void
require_process_list(void)
{
	if (parent_of(getpid()) != getppid())
		errx(EX_OSERR, "without /proc, the command could not be ended");
}

/* Returns one that we are not allowed to signal, or 0. */
pid_t
signal_descendants(int signo)
{
	pid_t beyond_reach = 0;
	DIR *proc = opendir("/proc");
	pid_t self = getpid();
	struct dirent *entry;

	if (!proc)
		err(EX_OSERR, "could not open /proc");
	while ((entry = readdir(proc)))
	{
		pid_t pid = atoi(entry->d_name);
		pid_t ancestor = pid;

		while (ancestor > 0 && ancestor != self)
			ancestor = parent_of(ancestor);
		if (ancestor == self && pid != self && kill(pid, signo) < 0 &&
			errno == EPERM)
			beyond_reach = pid;
	}
	closedir(proc);
	return beyond_reach;
}
