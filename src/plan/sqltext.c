/*
 * sqltext.c
 *	  Cutting pieces out of a statement's text.
 *
 * The server cannot print a raw parse tree, so advice is made of the user's own
 * text.  The server's scanner tells words from strings and comments.
 */
#include "postgres.h"

#include "lib/stringinfo.h"
#include "parser/scanner.h"
#include "utils/builtins.h"

#include "plan/sqltext.h"

typedef struct Scan
{
	const char *text;
	const char *token; /* a string of its own, until the next one is read */
	const char *start; /* of the token in "text" */
	const char *end;
	const char *previous_end;
	core_yyscan_t scanner;
	core_yy_extra_type extra;
} Scan;

/* Reads a token.  After the last, returns false with "start" at the end. */
static bool
next(Scan *scan)
{
	core_YYSTYPE value;
	YYLTYPE at;
	bool found;

	if (scan->scanner == NULL)
		scan->scanner = scanner_init(scan->text, &scan->extra, &ScanKeywords,
									 ScanKeywordTokens);
	found = core_yylex(&value, &at, scan->scanner) != 0;
	scan->token = found ? scan->extra.scanbuf + at : "";
	scan->start = scan->text + (found ? at : strlen(scan->text));
	scan->previous_end = scan->end != NULL ? scan->end : scan->start;
	scan->end = scan->start + strlen(scan->token);
	return found;
}

/* The first such keyword or mark outside of brackets, or else the end. */
const char *
sql_find(const char *text, const char *word)
{
	Scan scan = {text};
	bool qualified = false;
	int depth = 0;

	while (next(&scan) &&
		   (depth != 0 || qualified || pg_strcasecmp(scan.token, word) != 0))
	{
		qualified = strcmp(scan.token, ".") == 0;
		depth +=
			(int) strspn(scan.token, "([") - (int) strspn(scan.token, ")]");
	}
	scanner_finish(scan.scanner);
	return scan.start;
}

const char *
sql_skip(const char *text, int tokens)
{
	Scan scan = {text};

	while (next(&scan) && tokens > 0)
		tokens--;
	scanner_finish(scan.scanner);
	return scan.start;
}

/* Rename a column in what the server has deparsed, but no type or function. */
char *
sql_rename(const char *text, const char *old, const char *new)
{
	StringInfo result = makeStringInfo();
	Scan scan = {text};
	bool is_other = false;

	while (next(&scan))
	{
		is_other |= strcmp(scan.token, old) != 0 || strspn(scan.end, "(.") > 0;
		appendStringInfo(result, "%s%s",
						 scan.start > scan.previous_end ? " " : "",
						 is_other ? scan.token : new);
		is_other =
			strspn(scan.token, ":.") > 0 || strcmp(scan.token, "COLLATE") == 0;
	}
	scanner_finish(scan.scanner);
	return result->data;
}

/* Without comments, so that more can follow it.  "to" may be NULL for the end. */
char *
sql_cut(const char *from, const char *to)
{
	return sql_rename(to != NULL ? pnstrdup(from, to - from) : from, "", "");
}

/* As a string constant that is easy to read. */
char *
sql_quote(const char *text)
{
	if (strpbrk(text, "'\\") == NULL || strchr(text, '$') != NULL)
		return quote_literal_cstr(text);
	return psprintf("$$%s$$", text);
}
