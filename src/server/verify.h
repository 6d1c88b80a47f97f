/*
 * verify.h
 *	  Checking a table's rows against constraints, as ALTER TABLE does.
 */
#ifndef DBCOORD_VERIFY_H
#define DBCOORD_VERIFY_H

#include "access/htup.h"
#include "nodes/primnodes.h"

/* A check constraint or a NOT NULL. */
typedef struct Condition
{
	Expr *test;		   /* false for a row that breaks it */
	char *name;		   /* of the check, or else NULL */
	AttrNumber column; /* that is to be NOT NULL */
} Condition;

extern void verify_rows(Oid relid, Oid suspects, List *conditions);
extern void verify_foreign_key(HeapTuple constraint, bool one_row);
extern void verify_foreign_key_unadded(HeapTuple constraint, const char *name);
extern void constraint_set_not_valid(Oid constraint);
extern char *constraint_clause(Oid constraint);

#endif /* DBCOORD_VERIFY_H */
