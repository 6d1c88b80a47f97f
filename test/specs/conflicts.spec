# Who waits for whom, and for how long.

session a
setup			{ BEGIN; }
step a_lock		{ SELECT coord_lock('account', 1); }
step a_share	{ SELECT coord_lock('account', 1, mode => 'shared'); }
step a_session	{ SELECT coord_lock('account', 1, session => true); }
step a_child	{ SELECT coord_lock('card', 1, within => ARRAY['account:1']); }
step a_stock	{ SELECT pg_advisory_xact_lock(coord_key('account', 1)); }
step a_old		{ SELECT pg_advisory_xact_lock(77); }
step a_save		{ SAVEPOINT s; }
step a_undo		{ ROLLBACK TO s; }
step a_unlock	{ SELECT coord_unlock('account', 1); }
step a_commit	{ COMMIT; }

session b
setup			{ BEGIN; SET dbcoord.default_timeout = -1; }
step b_lock		{ SELECT coord_lock('account', 1); }
step b_share	{ SELECT coord_lock('account', 1, mode => 'shared'); }
step b_other	{ SELECT coord_lock('account', 2), coord_lock('user', 1); }
step b_try		{ SELECT coord_try_lock('account', 1); }
step b_nowait	{ SELECT coord_lock('account', 1, 0); }
step b_brief	{ SELECT coord_try_lock('card', 2, 10, within => ARRAY['account:1']); }
step b_many		{ SELECT coord_try_lock_many('account', ARRAY[1,2,3,4]); }
step b_sibling	{ SELECT coord_lock('card', 2, within => ARRAY['account:1']); }
step b_new		{ SELECT coord_lock('account', 1, legacy_key => 77); }
step b_count	{ SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid(); }
teardown		{ ROLLBACK; }

# An exclusive lock excludes both modes, and no other name.
permutation a_lock b_other b_lock a_commit
permutation a_lock b_share a_commit

# Shared holders exclude only an exclusive one.
permutation a_share b_share b_lock a_commit

# A refusal leaves the transaction usable, and nothing held.
permutation a_lock b_try b_many b_count a_commit b_many b_count
permutation a_lock b_nowait a_commit

# (*) reports the step as waiting, however soon it times out.
permutation a_lock b_brief(*) b_count a_commit

# A session lock outlasts its transaction; a savepoint's lock does not.
permutation a_session b_lock a_commit a_unlock
permutation a_save a_lock b_lock a_undo a_commit

# Siblings run side by side, and keep their parent from others.
permutation a_child b_sibling b_share a_commit

# Stock locks on the same key, or on the legacy key, exclude ours.
permutation a_stock b_lock a_commit
permutation a_old b_new a_commit
