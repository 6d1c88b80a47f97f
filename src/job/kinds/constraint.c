/*
 * constraint.c
 *	  The job that validates a constraint which is in force, but NOT VALID.
 *
 * That is a foreign key whose old rows were checked ahead, when nothing yet kept
 * bad ones from coming in.  Release 1.1 has also left checks of this kind.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/pg_constraint.h"
#include "commands/event_trigger.h"
#include "commands/tablecmds.h"
#include "commands/trigger.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "base/compat.h"
#include "job/job.h"
#include "server/verify.h"

static const FormData_pg_constraint *
constraint_on(Oid table, Oid constraint)
{
	HeapTuple row =
		SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(constraint));
	Form_pg_constraint form =
		row != NULL ? (Form_pg_constraint) GETSTRUCT(row) : NULL;

	return form != NULL && form->conrelid == table ? form : NULL;
}

/* The name serves at the origin too, since a change of type makes one anew. */
static Finding
find(Job *job)
{
	const FormData_pg_constraint *form = constraint_on(job->relid, job->object);

	if (form == NULL)
		form = constraint_on(job->relid,
							 get_relation_constraint_oid(job->relid, job->name,
														 true));
	if (form == NULL)
		return OidIsValid(job->object) ? OBJECT_FINISHED : OBJECT_MISSING;

	job->found = job->object = form->oid;
	return form->convalidated || !constraint_is_enforced(form) ? OBJECT_FINISHED
															   : OBJECT_PENDING;
}

/*
 * Event triggers have seen the constraint added, and do not see this.  We may be
 * inside another statement that collects commands for them, and older minor
 * releases crash there on one that they did not see begin.
 */
static void
finish_now(Job *job)
{
	AlterTableCmd *command = makeNode(AlterTableCmd);
	HeapTuple row =
		SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(job->found));
	Form_pg_constraint form = (Form_pg_constraint) GETSTRUCT(row);
	Identity before;

	/* Rows may break a deferred key until the commit, so leave it to the worker. */
	if (AfterTriggerPendingOnRel(job->relid) ||
		AfterTriggerPendingOnRel(form->confrelid))
		return;
	before = job_become_owner(job);

	/* VALIDATE CONSTRAINT takes a temporal key for a plain one. */
	if (constraint_is_temporal(form))
		verify_foreign_key(row, false);

	command->subtype = AT_ValidateConstraint;
	command->name = get_constraint_name(job->found);
	EventTriggerInhibitCommandCollection();
	PG_TRY();
	{
		AlterTableInternal(job->relid, list_make1(command), true);
	}
	PG_FINALLY();
	{
		EventTriggerUndoInhibitCommandCollection();
	}
	PG_END_TRY();
	end_as_owner(before);
	CommandCounterIncrement();
}

static bool
advance(Job *job, Stage *stage)
{
	PushActiveSnapshot(GetTransactionSnapshot());
	finish_now(job);
	PopActiveSnapshot();
	return true;
}

static bool
is_needed(const Job *job, const Needs *needs)
{
	const FormData_pg_constraint *form = constraint_on(job->relid, job->found);

	return (needs->needs & NEED_VALIDATED) && form != NULL &&
		   (needs_cover_table(needs, job->relid) ||
			needs_cover_table(needs, form->confrelid));
}

static void
describe(Job *job)
{
	const char *clause = constraint_clause(job->found);

	job->name = get_constraint_name(job->found);
	if (clause != NULL)
		job->definition =
			psprintf("ALTER TABLE %s ADD CONSTRAINT %s %s", job->table_name,
					 quote_identifier(job->name), clause);
}

const JobKind constraint_job = {"constraint", "constraint", "checking rows",
								find,		  advance,		finish_now,
								is_needed,	  describe};
