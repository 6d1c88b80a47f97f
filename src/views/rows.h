/*
 * rows.h
 *	  Building the rows of a view, column by column.
 */
#ifndef DBCOORD_ROWS_H
#define DBCOORD_ROWS_H

#include "funcapi.h"
#include "utils/tuplestore.h"

#include "base/duration.h"
#include "base/name.h"

#define MAX_COLUMNS 32

typedef struct Rows
{
	Tuplestorestate *store;
	TupleDesc desc;
	int column;
	Datum values[MAX_COLUMNS];
	bool nulls[MAX_COLUMNS];
} Rows;

static inline void
put_if(Rows *rows, bool known, Datum value)
{
	rows->values[rows->column] = value;
	rows->nulls[rows->column++] = !known;
}

static inline void
put(Rows *rows, Datum value)
{
	put_if(rows, true, value);
}

static inline void
put_null(Rows *rows)
{
	put_if(rows, false, 0);
}

static inline void
put_ms(Rows *rows, bool known, double microseconds)
{
	put_if(rows, known, Float8GetDatum(microseconds / MSEC));
}

extern void rows_begin(Rows *rows, FunctionCallInfo fcinfo);
extern void rows_next(Rows *rows);
extern void put_text(Rows *rows, const char *string);
extern void put_name(Rows *rows, const char *string);
extern void put_label(Rows *rows, const Label *label, Oid role);
extern void put_pids(Rows *rows, const int *pids, int count);
extern const char *visible_database(Oid database);

#endif /* DBCOORD_ROWS_H */
