/*
 * command.c
 *		Run the command, and see that it never runs without the lock.
 *
 * There are three processes:
 *
 *		dbcoord-run		watches the connection and receives signals
 *		  the keeper	delivers them, and ends the command when told to
 *		    the command
 *
 * dbcoord-run writes each signal's number to a pipe.  The end of that pipe
 * tells the keeper to end the command, so a SIGKILL tells it too.  Both hold
 * the connection's socket: if either is killed, the lock lasts until the other
 * has ended the command.
 *
 * To end the command is to end all its descendants, since many a tool is a
 * script around the program that does the work.  We find them as a subreaper
 * and not as a process group, because a command in a group of its own would
 * lose the terminal and the shell's job control.
 */
#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <sysexits.h>
#include <unistd.h>

#include "run.h"

/* From SIGTERM to SIGKILL.  open_connection() counts on this. */
#define GRACE_MS 10000
#define RECHECK_MS 20

/* As the shell has them. */
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127
#define EXIT_SIGNAL_BASE 128

/* Added to a signal's number in the pipe. */
#define FROM_KEYBOARD 0x80

static const int forwarded_signals[] = {SIGHUP,	 SIGINT,  SIGQUIT,
										SIGTERM, SIGUSR1, SIGUSR2};

/* The mask that we were started with, which the command gets too. */
static sigset_t original_mask;

static int
must(int result, const char *call)
{
	if (result < 0)
		err(EX_OSERR, "%s failed", call);
	return result;
}

static void
die_of_signal(int signo)
{
	raise(signo);
	_exit(EXIT_SIGNAL_BASE + signo);
}

/*
 * While there is no command, a signal ends us.  That takes a handler, since the
 * first process of a container is immune to default actions.
 */
void
exit_on_signals(void)
{
	struct sigaction action = {.sa_handler = die_of_signal,
							   .sa_flags = SA_RESETHAND | SA_NODEFER};

	for (size_t i = 0; i < lengthof(forwarded_signals); i++)
	{
		struct sigaction inherited;

		/* What nohup ignores stays ignored, for the command as well. */
		sigaction(forwarded_signals[i], NULL, &inherited);
		if (inherited.sa_handler != SIG_IGN)
			sigaction(forwarded_signals[i], &action, NULL);
	}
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

	/* It reads "pid (name) S ppid ...", and the name may hold anything. */
	name_end = strrchr(buffer, ')');
	return name_end ? atoi(name_end + strlen(") S ")) : 0;
}

/* Returns one that we are not allowed to signal, or 0. */
static pid_t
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

/* Orphans become our children, so no children means no descendants. */
static bool
have_descendants(void)
{
	pid_t pid;

	while ((pid = waitpid(-1, NULL, WNOHANG)) > 0)
		;
	return pid == 0;
}

static void
end_descendants(void)
{
	int64_t deadline = now_ms() + GRACE_MS;
	bool warned = false;

	if (have_descendants())
		signal_descendants(SIGTERM);
	while (have_descendants())
	{
		pid_t survivor = now_ms() >= deadline ? signal_descendants(SIGKILL) : 0;

		if (survivor != 0 && !warned)
			warnx("not permitted to end process %d; waiting for it", survivor);
		warned |= survivor != 0;
		poll(NULL, 0, RECHECK_MS);
	}
}

/*
 * Reap what has exited, and if that includes the child, give its exit status.
 * A child that was killed had no chance to wait for its own, so we end them.
 */
static bool
child_has_ended(pid_t child, int *status)
{
	int how;
	pid_t pid;

	while ((pid = waitpid(-1, &how, WNOHANG)) != child)
	{
		if (pid <= 0)
			return false;
	}
	if (WIFSIGNALED(how))
	{
		end_descendants();
		*status = EXIT_SIGNAL_BASE + WTERMSIG(how);
	}
	else
		*status = WEXITSTATUS(how);
	return true;
}

/* Wait for a signal, and return true, or for fd to be readable. */
static bool
await_signal(int signals, int fd, struct signalfd_siginfo *info)
{
	struct pollfd fds[] = {{fd, POLLIN, 0}, {signals, POLLIN, 0}};

	must((int) TEMP_FAILURE_RETRY(poll(fds, lengthof(fds), -1)), "poll");
	return !fds[0].revents && read(signals, info, sizeof(*info)) > 0;
}

static _Noreturn void
exec_command(char **command, pid_t keeper)
{
	int error;

	/* The last resort, for when both of us are killed at once. */
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (getppid() != keeper)
		_exit(EX_OSERR);

	sigprocmask(SIG_SETMASK, &original_mask, NULL);
	execvp(command[0], command);
	error = errno;
	warn("could not run \"%s\"", command[0]);
	_exit(error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}

/* The keeper.  Of its own signals it heeds only SIGCHLD. */
static int
keep_command(char **command, int signals, int orders)
{
	pid_t keeper = getpid();
	pid_t child;
	int status;

	if (parent_of(keeper) != getppid())
		errx(EX_OSERR, "without /proc, the command could not be ended");

	must(prctl(PR_SET_CHILD_SUBREAPER, 1), "prctl");
	child = must(fork(), "fork");
	if (child == 0)
		exec_command(command, keeper);

	while (!child_has_ended(child, &status))
	{
		struct signalfd_siginfo info;
		unsigned char order;

		if (await_signal(signals, orders, &info))
			continue;
		if (read(orders, &order, 1) != 1)
		{
			end_descendants();
			return EX_UNAVAILABLE;
		}

		/* In our group it got Ctrl-C too, and many take a second as "abort". */
		if (!(order & FROM_KEYBOARD) || getpgid(child) != getpgrp())
			kill(child, order & ~FROM_KEYBOARD);
	}
	return status;
}

static void
forward_signal(const struct signalfd_siginfo *info, int orders)
{
	unsigned char order = info->ssi_signo;

	if (info->ssi_code == SI_KERNEL && (order == SIGINT || order == SIGQUIT))
		order |= FROM_KEYBOARD;
	if (order != SIGCHLD)
		must((int) write(orders, &order, 1), "write");
}

/* Returns a descriptor from which the signals that we watch can be read. */
static int
watch_signals(void)
{
	sigset_t set;

	/* Were it ignored, the kernel would discard the command's status. */
	signal(SIGCHLD, SIG_DFL);

	sigemptyset(&set);
	sigaddset(&set, SIGCHLD);
	for (size_t i = 0; i < lengthof(forwarded_signals); i++)
		sigaddset(&set, forwarded_signals[i]);
	sigprocmask(SIG_BLOCK, &set, &original_mask);
	return must(signalfd(-1, &set, SFD_CLOEXEC), "signalfd");
}

/* Returns the command's exit status, which means nothing if *lock_lost. */
int
run_command(char **command, bool *lock_lost)
{
	int signals = watch_signals();
	int connection = session_socket();
	int orders[2];
	pid_t keeper;
	int status;

	must(prctl(PR_SET_CHILD_SUBREAPER, 1), "prctl");
	must(pipe2(orders, O_CLOEXEC), "pipe");
	keeper = must(fork(), "fork");
	if (keeper == 0)
	{
		close(orders[1]);
		_exit(keep_command(command, signals, orders[0]));
	}

	/* We keep the read end too, so that a late order cannot raise SIGPIPE. */
	*lock_lost = false;
	while (!child_has_ended(keeper, &status))
	{
		struct signalfd_siginfo info;

		if (await_signal(signals, connection, &info))
		{
			if (!*lock_lost)
				forward_signal(&info, orders[1]);
		}
		else if (!session_is_alive())
		{
			close(orders[1]);
			connection = -1; /* which poll() ignores */
			*lock_lost = true;
			session_report_notices();
			warnx("lost the connection and the lock; ending the command");
		}
	}

	sigprocmask(SIG_SETMASK, &original_mask, NULL);
	return status;
}
