# The server's deadlock detector sees every wait.
#
# Only b looks for deadlocks, so it is always the victim.  (*) reports its step
# as waiting, however soon it fails.

setup		{ CREATE TABLE accounts AS SELECT 1 AS id; }
teardown	{ DROP TABLE accounts; }

session a
setup			{ BEGIN; SET dbcoord.default_timeout = -1; SET deadlock_timeout = '1h'; }
step a_1		{ SELECT coord_lock('account', 1); }
step a_2		{ SELECT coord_lock('account', 2); }
step a_share	{ SELECT coord_lock('account', 1, mode => 'shared'); }
step a_child	{ SELECT coord_lock('card', 'a', within => ARRAY['account:1']); }
step a_update	{ UPDATE accounts SET id = id; }
step a_many		{ SELECT coord_lock_many('account', ARRAY[1,2,3,4]); }
step a_commit	{ COMMIT; }

session b
setup			{ BEGIN; SET dbcoord.default_timeout = -1; SET deadlock_timeout = '10ms'; }
step b_1		{ SELECT coord_lock('account', 1); }
step b_2		{ SELECT coord_lock('account', 2); }
step b_try		{ SELECT coord_try_lock('account', 1, 3600000, session => true, within => ARRAY['bank:b']); }
step b_share	{ SELECT coord_lock('account', 1, mode => 'shared'); }
step b_child	{ SELECT coord_lock('card', 'b', within => ARRAY['account:1']); }
step b_update	{ UPDATE accounts SET id = id; }
step b_many		{ SELECT coord_lock_many('account', ARRAY[4,3,2,1]); }
step b_end		{ ROLLBACK; }
step b_count	{ SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid(); }

session c
step c_2		{ SELECT coord_lock('account', 2, session => true); }
step c_unlock	{ SELECT coord_unlock_all(); }

# Nothing is ordered across calls.
permutation a_1 b_2 a_2(b_1) b_1(*) b_end a_commit

# A try form raises it too, and its session intent is not left behind.
permutation a_1 b_2 a_2(b_try) b_try(*) b_end b_count a_commit

# A cycle through a row lock.
permutation a_1 b_update a_update(b_1) b_1(*) b_end a_commit

# Two holders that both want more: of a shared lock, and of their parent.
permutation a_share b_share a_1(b_1) b_1 b_end a_commit
permutation a_child b_child a_1(b_1) b_1 b_end a_commit

# One call takes its keys in one order, whatever the order of its array.
permutation c_2 a_many b_many c_unlock a_commit b_end
