/*
 * main.c
 *		dbcoord-run's command line.
 */
#include <err.h>
#include <fcntl.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sysexits.h>
#include <unistd.h>

#include "run.h"

/* The server's own limit; it also keeps our deadline from overflowing. */
#define MAX_TIMEOUT_MS 1000000000000LL

/* Six times the longest must be a keepalive time that the kernel accepts. */
#define MIN_HEARTBEAT_MS 100
#define MAX_HEARTBEAT_MS 3600000
#define DEFAULT_HEARTBEAT_MS 5000

static const char help[] =
	"dbcoord-run runs a command while holding a lock in PostgreSQL.\n"
	"\n"
	"Usage:\n"
	"  dbcoord-run [OPTION]... --guard NAME [--] COMMAND [ARGUMENT]...\n"
	"  dbcoord-run [OPTION]... --lock SCOPE:ID [--] COMMAND [ARGUMENT]...\n"
	"  dbcoord-run [OPTION]... --check[=stock] [--] COMMAND [ARGUMENT]...\n"
	"\n"
	"Options:\n"
	"  -g, --guard=NAME       take this migration guard, and protect the command's DDL\n"
	"  -l, --lock=SCOPE:ID    take this lock\n"
	"      --check[=stock]    in CI: fail if the command's migrations would stall\n"
	"                         production, which has dbcoord or is a stock server\n"
	"      --report=FILE      also write the check's hazards there, as JSON\n"
	"  -s, --shared           take the lock in shared mode\n"
	"  -p, --permits=N        take one of the lock's N permits instead\n"
	"  -e, --every=INTERVAL   run only if nobody has in this period, such as '1 day'\n"
	"  -w, --within=SCOPE:ID  a lock that it lies within; repeat, outermost first\n"
	"  -t, --timeout=MS       wait this many milliseconds at most (default: no limit)\n"
	"  -d, --dbname=CONNINFO  database name, connection string or URI\n"
	"      --pace-ddl         pace the command's DDL, as --guard does by itself\n"
	"      --online-ddl       the same, with dbcoord.online_ddl on\n"
	"      --no-pacing        leave the command's PGOPTIONS alone\n"
	"      --heartbeat=MS     check the lock this often (default: 5000)\n"
	"  -q, --quiet            say nothing about waiting, timing out or not being due\n"
	"  -V, --version          show the version, then exit\n"
	"      --help             show this help, then exit\n"
	"\n"
	"The PG* environment variables apply, as they do to psql.\n"
	"\n"
	"The exit status is the command's, or 128 plus the signal that killed it, or:\n"
	"    0  with --every, another has this period\n"
	"   64  the arguments are wrong\n"
	"   65  the check has found hazards\n"
	"   69  the database cannot be used, the lock was lost, a job failed,\n"
	"       or the command's DDL was out of reach\n"
	"   71  a system call failed\n"
	"   75  the lock was not free in time\n"
	"  126  the command cannot be run\n"
	"  127  the command was not found\n";

static _Noreturn void
usage_error(const char *message)
{
	if (message)
		warnx("%s", message);
	fputs("Try \"dbcoord-run --help\" for more information.\n", stderr);
	exit(EX_USAGE);
}

static int64_t
parse_integer(const char *text, int64_t min, int64_t max, const char *complaint)
{
	char *end;
	long long value = strtoll(text, &end, 10);

	if (end == text || *end || value < min || value > max)
		usage_error(complaint);
	return value;
}

/* The server checks the rest of a name. */
static const char *
parse_lock_name(const char *text)
{
	if (!strchr(text, ':'))
		usage_error("a lock's name has the form SCOPE:ID");
	return text;
}

static Options
parse_options(int argc, char **argv)
{
	static const struct option long_options[] = {
		{"guard", required_argument, NULL, 'g'},
		{"lock", required_argument, NULL, 'l'},
		{"shared", no_argument, NULL, 's'},
		{"permits", required_argument, NULL, 'p'},
		{"every", required_argument, NULL, 'e'},
		{"within", required_argument, NULL, 'w'},
		{"timeout", required_argument, NULL, 't'},
		{"dbname", required_argument, NULL, 'd'},
		{"pace-ddl", no_argument, NULL, 'P'},
		{"online-ddl", no_argument, NULL, 'O'},
		{"no-pacing", no_argument, NULL, 'N'},
		{"check", optional_argument, NULL, 'C'},
		{"report", required_argument, NULL, 'R'},
		{"heartbeat", required_argument, NULL, 'B'},
		{"quiet", no_argument, NULL, 'q'},
		{"version", no_argument, NULL, 'V'},
		{"help", no_argument, NULL, 'H'},
		{NULL, 0, NULL, 0},
	};
	Options options = {.timeout_ms = NO_TIMEOUT,
					   .heartbeat_ms = DEFAULT_HEARTBEAT_MS};
	const char *production = NULL;
	const char *report_path = NULL;
	int nlocks = 0;
	int nwithin = 0;
	int c;

	/* "+" stops at the command, whose options are its own. */
	while ((c = getopt_long(argc, argv, "+g:l:sp:e:w:t:d:qV", long_options,
							NULL)) != -1)
	{
		switch (c)
		{
			case 'g':
				options.guard = true;
				options.name = optarg;
				nlocks++;
				break;
			case 'l':
				options.name = parse_lock_name(optarg);
				nlocks++;
				break;
			case 's':
				options.shared = true;
				break;
			case 'p':
				parse_integer(optarg, 1, MAX_PERMITS,
							  "--permits takes 1 to 1024");
				options.permits = optarg;
				break;
			case 'e':
				options.every = optarg;
				break;
			case 'w':
				if (nwithin == MAX_WITHIN)
					usage_error("too many --within options");
				options.within[nwithin++] = parse_lock_name(optarg);
				break;
			case 't':
				options.timeout_ms = parse_integer(
					optarg, NO_TIMEOUT, MAX_TIMEOUT_MS,
					"--timeout takes whole milliseconds, or -1 for no limit");
				break;
			case 'd':
				options.dbname = optarg;
				break;
			case 'P':
				if (!options.ddl_setting) /* online DDL includes pacing */
					options.ddl_setting = "dbcoord.pace_ddl";
				break;
			case 'O':
				options.ddl_setting = "dbcoord.online_ddl";
				break;
			case 'C':
				options.check = 1;
				production = optarg;
				break;
			case 'R':
				report_path = optarg;
				break;
			case 'N':
				options.no_pacing = true;
				break;
			case 'B':
				options.heartbeat_ms = parse_integer(
					optarg, MIN_HEARTBEAT_MS, MAX_HEARTBEAT_MS,
					"--heartbeat takes 100 to 3600000 milliseconds");
				break;
			case 'q':
				options.quiet = true;
				break;
			case 'V':
				puts("dbcoord-run " VERSION_STRING);
				exit(EXIT_SUCCESS);
			case 'H':
				fputs(help, stdout);
				exit(EXIT_SUCCESS);
			default:
				usage_error(NULL); /* getopt_long has said why */
		}
	}

	if (production && strcmp(production, "stock") != 0)
		usage_error("--check takes no value, or \"stock\"");
	if (production)
		options.check = 2;

	/* Two checks of one database would take each other's connections. */
	if (options.check && nlocks == 0)
	{
		options.guard = true;
		options.name = "dbcoord-run --check";
	}
	else if (nlocks != 1)
		usage_error("exactly one --guard or --lock is required");
	if (options.guard &&
		(options.shared || nwithin > 0 || options.permits || options.every))
		usage_error(
			"--shared, --within, --permits and --every go with --lock only");
	if ((options.check && !options.guard) || (report_path && !options.check))
		usage_error(
			"--report goes with --check only, and --check not with --lock");
	if (options.no_pacing && options.ddl_setting)
		usage_error("--no-pacing contradicts --pace-ddl and --online-ddl");
	if (options.permits && options.shared)
		usage_error("a permit cannot be --shared");

	/* An empty name is likely an unset variable; libpq would pick a database. */
	if (options.dbname && !*options.dbname)
		usage_error(
			"--dbname is empty; leave it out to use the default database");
	if (optind == argc)
		usage_error("no command was given");
	options.command = argv + optind;
	if (report_path && !(options.report = fopen(report_path, "we")))
		err(EX_USAGE, "could not write \"%s\"", report_path);
	return options;
}

/*
 * If we were started with stderr closed, the connection could take its number
 * and our messages would go to the server.  The command finds it closed still.
 */
static void
reserve_standard_descriptors(void)
{
	int fd = 0;

	while (fd >= 0 && fd <= STDERR_FILENO)
		fd = open("/dev/null", O_RDWR | O_CLOEXEC);
	close(fd);
}

int
main(int argc, char **argv)
{
	Options options;
	int status;

	reserve_standard_descriptors();
	options = parse_options(argc, argv);
	exit_on_signals();

	session_open(&options);
	if (options.every)
		schedule_acquire(&options);
	else
		lock_acquire(&options, NULL);
	pacing_export(&options);

	heartbeat_start(&options);
	status = run_command(&options);
	if (status == LOCK_LOST)
		return EX_UNAVAILABLE;

	/* Success must mean that the lock was held to the end. */
	if (heartbeat_stop(&options) && pacing_end(&options, &status) &&
		lock_release(&options, &status))
		connection_exit(status);
	warnx("the lock may have been lost before the command ended");
	return status == EXIT_SUCCESS ? EX_UNAVAILABLE : status;
}
