/*
 * grants.c
 *	  Which roles may use a scope, by this backend's copy of coord_grants.
 *
 * The copy is invalidated as the policy's is.  But an old or missing copy must
 * never admit anybody, so a call that needs a new one waits for the table.  Only
 * a table that has no pages need not be waited for, so a database without grants
 * is never held up.
 *
 * Memberships are not copied: the server keeps its own cache of them current.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/memutils.h"

#include "base/compat.h"
#include "core/grants.h"
#include "core/report.h"
#include "server/latest.h"
#include "server/owntable.h"

static const TableShape shape = {"coord_grants", 2,
								 (const Oid[]){TEXTOID, TEXTOID}};

/* A scope that has rows, and those of their roles that exist. */
typedef struct Restriction
{
	char scope[MAX_SCOPE_BYTES + 1]; /* the hash key */
	List *roles;
} Restriction;

static MemoryContext context;
static HTAB *restrictions; /* NULL if there are none */
static Oid table_oid;	   /* invalid before the update to 1.1 */
static bool valid;

static Restriction *
find(Utf8 scope, HASHACTION action, bool *found)
{
	char key[MAX_SCOPE_BYTES + 1];

	utf8_copy(key, scope, MAX_SCOPE_BYTES);
	return hash_search(restrictions, key, action, found);
}

static void
add_row(HeapTuple row, TupleDesc desc)
{
	bool no_scope;
	bool no_role;
	Datum scope = heap_getattr(row, 1, desc, &no_scope);
	Datum rolname = heap_getattr(row, 2, desc, &no_role);
	Restriction *restriction;
	Utf8 name;
	Oid role;
	bool found;

	if (no_scope || no_role)
		return;
	name = utf8_from_text(DatumGetTextPP(scope));
	if (name.len > MAX_SCOPE_BYTES) /* it has grown in UTF-8 */
		return;
	role = get_role_oid(TextDatumGetCString(rolname), true);

	if (restrictions == NULL)
		restrictions = hash_create("dbcoord grants", 16,
								   &(HASHCTL){.keysize = MAX_SCOPE_BYTES + 1,
											  .entrysize = sizeof(Restriction),
											  .hcxt = context},
								   HASH_ELEM | HASH_STRINGS | HASH_CONTEXT);
	restriction = find(name, HASH_ENTER, &found);
	if (!found)
		restriction->roles = NIL;
	if (OidIsValid(role))
		restriction->roles = lappend_oid(restriction->roles, role);
}

static void
load(Relation table)
{
	MemoryContext caller = MemoryContextSwitchTo(context);
	LatestScan scan;
	HeapTuple row;

	latest_begin(&scan, table, NULL, 0, NULL);
	while ((row = latest_next(&scan)) != NULL)
		add_row(row, RelationGetDescr(table));
	latest_end(&scan);
	MemoryContextSwitchTo(caller);
}

static bool
attempt_load(Call *call)
{
	LockName name = {call->scope, utf8_from_cstring(shape.name)};
	LockRef obstacle;
	Relation table;

	if (context == NULL)
		context = AllocSetContextCreate(TopMemoryContext, "dbcoord grants",
										ALLOCSET_SMALL_SIZES);
	restrictions = NULL;
	MemoryContextReset(context);

	/* Set first, so that a change from now on is not missed. */
	table_oid = InvalidOid;
	valid = true;
	table_oid = own_relation_if_installed(shape.name);
	if (!OidIsValid(table_oid))
		return true;

	table = own_table_try_open(table_oid, AccessShareLock, &shape, &obstacle);
	if (table != NULL)
	{
		load(table);
		table_close(table, AccessShareLock);
		return true;
	}

	/* A rewrite that has emptied the old file has announced itself by now. */
	if (own_table_has_no_pages(table_oid))
	{
		AcceptInvalidationMessages();
		return valid;
	}
	valid = false;
	call_blocked(call, &name, obstacle);
	return false;
}

static pg_noinline bool
reload(Duration *timeout, bool is_try)
{
	Outcome outcome;
	Call call;

	call_init(&call, WAITER_LOCK, utf8_from_cstring(SCOPE_GRANTS), NULL, false,
			  *timeout);
	call.owner = CurTransactionResourceOwner;
	PG_TRY();
	{
		outcome = call_run(&call, attempt_load);
	}
	PG_CATCH();
	{
		valid = false;
		PG_RE_THROW();
	}
	PG_END_TRY();

	if (outcome != OUTCOME_GRANTED && !is_try)
		report_refusal(&call.contention, outcome,
					   (Refusal){"read", shape.name, *timeout, "The table"});
	if (call.contended && *timeout != 0)
		*timeout = Max(time_until(call.deadline), 1);
	return outcome == OUTCOME_GRANTED;
}

/*
 * Catch up with all committed changes, and take any wait off *timeout.  If that
 * runs out, it raises 55P03, or returns false for a try form.
 */
bool
grants_refresh(Duration *timeout, bool is_try)
{
	AcceptInvalidationMessages();
	return likely(valid) || reload(timeout, is_try);
}

/* After grants_refresh: raise an error unless the current role may use a scope. */
void
grants_check(Utf8 scope)
{
	const Restriction *restriction =
		restrictions != NULL ? find(scope, HASH_FIND, NULL) : NULL;
	ListCell *cell;

	if (restriction == NULL)
		return;
	foreach(cell, restriction->roles)
	{
		if (is_member_of_role(GetUserId(), lfirst_oid(cell)))
			return;
	}
	if (!superuser())
		ereport(
			ERROR, errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			errmsg("permission denied for scope %s", id_quoted(scope)),
			errdetail(
				"Role \"%s\" is not a member of any role that coord_grants lists for it.",
				GetUserNameFromId(GetUserId(), false)),
			errreason("coord_not_granted"));
}

/* Both steps, for a call's own scope and its legacy key. */
bool
grants_admit(Call *call, bool is_try)
{
	if (!grants_refresh(&call->timeout, is_try))
		return false;
	if (restrictions == NULL)
		return true;

	grants_check(call->scope);
	for (int i = 0; i < call->nrequests; i++)
	{
		const Request *request = &call->requests[i];

		if (request->implied && scope_is_reserved(request->name.scope))
			grants_check(request->name.scope);
	}
	return true;
}

/* While there is no table, any new one could be it. */
void
grants_invalidate(Datum arg, Oid relid)
{
	if (relid == table_oid || !OidIsValid(relid) || !OidIsValid(table_oid))
		valid = false;
}

/* A name may stand for another role now. */
void
grants_invalidate_roles(Datum arg, int cache, uint32 hash)
{
	valid = false;
}
