/*
 * proof.h
 *	  Constraints that hold with no scan.
 */
#ifndef DBCOORD_PLAN_PROOF_H
#define DBCOORD_PLAN_PROOF_H

#include "access/htup.h"
#include "catalog/pg_attribute.h"
#include "nodes/primnodes.h"

extern bool column_is_new(Oid table, AttrNumber column);
extern List *conditions_unproved(Oid relid, List *conditions, List *added);
extern bool foreign_key_is_proved(HeapTuple key);
extern Bitmapset *foreign_key_columns(HeapTuple key);
extern bool foreign_key_is_fixed(HeapTuple key);
extern char *foreign_key_signature(HeapTuple key);
extern Expr *check_expression(HeapTuple check);
extern Expr *not_null_expression(const FormData_pg_attribute *column);

#endif /* DBCOORD_PLAN_PROOF_H */
