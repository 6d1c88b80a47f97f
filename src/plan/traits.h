/*
 * traits.h
 *	  What an index or a constraint uses, and what can go wrong with it.
 */
#ifndef DBCOORD_PLAN_TRAITS_H
#define DBCOORD_PLAN_TRAITS_H

#include "nodes/bitmapset.h"
#include "nodes/pg_list.h"

extern List *index_expressions(Oid index, bool with_predicate);
extern Bitmapset *index_columns(Oid index);
extern Bitmapset *index_key_columns(Oid index);
extern Bitmapset *expression_columns(Node *expression);
extern bool expression_is_fixed(Node *expression);
extern bool expression_can_fail(Node *expression);
extern bool indexes_compute_the_same(Oid one, Oid other);
extern bool index_can_fail(Oid index);
extern bool index_can_refuse(Oid index);
extern List *object_uses(Oid class, Oid object, Oid table);
extern List *object_dependents(Oid class, Oid object);
extern List *object_users(Oid class, Oid object);

#endif /* DBCOORD_PLAN_TRAITS_H */
