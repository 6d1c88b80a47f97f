/*
 * command.c
 *		Run the command, and see that it never runs without the lock.
 *
 * There are three processes:
 *
 *		dbcoord-run		keeps up the heartbeat and receives signals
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
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/wait.h>
#include <sysexits.h>
#include <unistd.h>

#include "run.h"

#define RECHECK_MS 20

/* As the shell has them. */
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127
#define EXIT_SIGNAL_BASE 128

static const int forwarded_signals[] = {SIGHUP,	 SIGINT,  SIGQUIT,
										SIGTERM, SIGUSR1, SIGUSR2};

/* The mask that we were started with, which the command gets too. */
static sigset_t original_mask;

/* From SIGTERM to SIGKILL. */
static int64_t grace_ms;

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
	int64_t deadline = now_ms() + grace_ms;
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

/* Writes one byte to "attempts" if the command starts, and else none or two. */
static _Noreturn void
exec_command(char **command, pid_t keeper, int attempts)
{
	int error;

	/* The last resort, for when both of us are killed at once. */
	die_with_parent();
	if (getppid() != keeper || write(attempts, "", 1) != 1)
		_exit(EX_OSERR);

	sigprocmask(SIG_SETMASK, &original_mask, NULL);
	execvp(command[0], command);
	error = errno;
	warn("could not run \"%s\"", command[0]);
	must((int) write(attempts, "", 1), "write");
	_exit(error == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}

/* The keeper.  Of its own signals it heeds only SIGCHLD. */
static int
keep_command(char **command, int signals, int orders, int attempts)
{
	pid_t keeper = getpid();
	pid_t child;
	int status;

	require_process_list();
	adopt_orphans();
	child = must(fork(), "fork");
	if (child == 0)
		exec_command(command, keeper, attempts);
	close(attempts);

	while (!child_has_ended(child, &status))
	{
		struct pollfd fds[] = {{orders, POLLIN, 0}, {signals, POLLIN, 0}};
		unsigned char order;

		poll_until(fds, lengthof(fds), NEVER);
		(void) read_signal(signals);
		if (!fds[0].revents)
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
	return open_signals(&set);
}

/* Returns the command's exit status, or LOCK_LOST. */
int
run_command(const Options *options)
{
	int signals = watch_signals();
	const char *loss = NULL;
	int orders[2];
	int attempts[2];
	char bytes[2];
	pid_t keeper;
	int status;

	grace_ms = GRACE_BEATS * options->heartbeat_ms;
	adopt_orphans();
	must(pipe2(orders, O_CLOEXEC), "pipe");
	must(pipe2(attempts, O_CLOEXEC), "pipe");
	keeper = must(fork(), "fork");
	if (keeper == 0)
	{
		close(orders[1]);
		_exit(keep_command(options->command, signals, orders[0], attempts[1]));
	}
	close(attempts[1]);
	if (options->every &&
		!schedule_settle(options, read(attempts[0], bytes, 2) == 1 &&
									  read(attempts[0], bytes, 1) == 0))
		loss = "could not record the period";

	/*
	 * Nothing here may block, or the command would run on without the lock.
	 * That rules out printing, since stderr may be a full pipe.  We keep the
	 * read end of ours, so that a late order cannot raise SIGPIPE.
	 */
	while (!loss && !child_has_ended(keeper, &status) &&
		   (loss = heartbeat_check(options)) == NULL)
	{
		struct pollfd fds[] = {connection_pollfd(), {signals, POLLIN, 0}};
		unsigned char order;

		poll_until(fds, lengthof(fds), heartbeat_due(options));
		order = read_signal(signals);
		if (order != 0 && order != SIGCHLD)
			must((int) write(orders[1], &order, 1), "write");
	}

	if (loss)
	{
		close(orders[1]);
		hold_reports(false);
		warnx("%s; ending the command", loss);
		while (!child_has_ended(keeper, &status))
			poll(NULL, 0, RECHECK_MS);
	}
	sigprocmask(SIG_SETMASK, &original_mask, NULL);
	return loss ? LOCK_LOST : status;
}
