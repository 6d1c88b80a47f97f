/*
 * rows.c
 *	  Building the rows of a view, column by column.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/builtins.h"

#include "base/compat.h"
#include "server/activity.h"
#include "server/shmem.h"
#include "views/rows.h"

/* The function returns 0 when it has added its rows. */
void
rows_begin(Rows *rows, FunctionCallInfo fcinfo)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;

#if PG_VERSION_NUM >= 150001
	InitMaterializedSRF(fcinfo, 0);
#else
	MemoryContext caller =
		MemoryContextSwitchTo(result->econtext->ecxt_per_query_memory);

	result->returnMode = SFRM_Materialize;
	result->setResult = tuplestore_begin_heap(true, false, work_mem);
	result->setDesc = CreateTupleDescCopy(result->expectedDesc);
	MemoryContextSwitchTo(caller);
#endif
	*rows = (Rows){result->setResult, result->setDesc};
	shmem_attach();
}

/* Finish a row. */
void
rows_next(Rows *rows)
{
	if (rows->column != rows->desc->natts)
		elog(ERROR, "function declared with %d columns instead of %d",
			 rows->desc->natts, rows->column);
	tuplestore_putvalues(rows->store, rows->desc, rows->values, rows->nulls);
	rows->column = 0;
}

void
put_text(Rows *rows, const char *string)
{
	if (string == NULL)
		put_null(rows);
	else
		put(rows, CStringGetTextDatum(string));
}

void
put_name(Rows *rows, const char *string)
{
	Name name = palloc(sizeof(NameData));

	namestrcpy(name, string != NULL ? string : "");
	put_if(rows, string != NULL, NameGetDatum(name));
}

/* The scope, and the id if the caller may see those of this role. */
void
put_label(Rows *rows, const Label *label, Oid role)
{
	put_text(rows, utf8_to_server(label->scope));
	put_text(rows, may_see_role(role) ? utf8_to_server(label->id) : NULL);
}

void
put_pids(Rows *rows, const int *pids, int count)
{
	Datum *elements = palloc(count * sizeof(Datum));

	for (int i = 0; i < count; i++)
		elements[i] = Int32GetDatum(pids[i]);
	put(rows,
		PointerGetDatum(construct_array(elements, count, INT4OID, sizeof(int32),
										true, TYPALIGN_INT)));
}

/* A database's name; NULL if it is gone or its rows are not for the caller. */
const char *
visible_database(Oid database)
{
	return may_see_database(database) ? get_database_name(database) : NULL;
}
