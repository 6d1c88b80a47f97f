/*
 * before.h
 *	  The catalogs without the changes of this transaction.
 */
#ifndef DBCOORD_BEFORE_H
#define DBCOORD_BEFORE_H

#include "access/attnum.h"
#include "catalog/pg_class.h"
#include "nodes/pg_list.h"

extern List *rows_before(Oid catalog, Oid index, AttrNumber column, Oid value);
extern const FormData_pg_class *relation_before(Oid relid);
extern bool relation_row_is_changed(Oid relid);
extern bool catalog_is_changed(Oid catalog);

#endif /* DBCOORD_BEFORE_H */
