# Waiters are served in the order in which they came.

session a
setup			{ BEGIN; SET dbcoord.default_timeout = -1; }
step a_child	{ SELECT coord_lock('sandbox', 'a', within => ARRAY['workspace:w']); }
step a_reader	{ SELECT coord_lock('sandbox', 'a', mode => 'shared', within => ARRAY['workspace:w']); }
step a_try		{ SELECT coord_try_lock('sandbox', 'a2', within => ARRAY['workspace:w']); }
step a_another	{ SELECT coord_lock('sandbox', 'a2', within => ARRAY['workspace:w']); }
step a_parent	{ SELECT coord_lock('workspace', 'w'); }
step a_commit	{ COMMIT; }

session b
setup			{ BEGIN; SET dbcoord.default_timeout = -1; }
step b_parent	{ SELECT coord_lock('workspace', 'w'); }
step b_commit	{ COMMIT; }

session c
setup			{ BEGIN; SET dbcoord.default_timeout = -1; }
step c_child	{ SELECT coord_lock('sandbox', 'c', within => ARRAY['workspace:w']); }
step c_try		{ SELECT coord_try_lock('sandbox', 'c', within => ARRAY['workspace:w']); }
step c_parent	{ SELECT coord_lock('workspace', 'w'); }
step c_share	{ SELECT coord_lock('workspace', 'w', mode => 'shared'); }
step c_commit	{ COMMIT; }

permutation a_parent b_parent c_parent a_commit b_commit c_commit
permutation a_parent c_parent b_parent a_commit c_commit b_commit

# New children queue behind a waiting parent, so they cannot starve it.
permutation a_child b_parent c_try c_child a_commit b_commit c_commit

# A holder passes those who wait for it, even with a stronger intent and no wait.
permutation a_child b_parent a_try a_commit b_commit c_commit
permutation a_reader b_parent a_try a_commit b_commit c_commit
permutation a_reader b_parent a_parent a_commit b_commit c_commit

# It does not pass another holder.
permutation a_reader c_share b_parent a_try a_another c_commit a_commit b_commit
