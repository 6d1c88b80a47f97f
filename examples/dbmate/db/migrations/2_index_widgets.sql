-- migrate:up transaction:false
-- IF NOT EXISTS repairs an interrupted build only if the role has dbcoord.pace_ddl on.
CREATE INDEX CONCURRENTLY IF NOT EXISTS widgets_name ON widgets (name);

-- migrate:down transaction:false
DROP INDEX CONCURRENTLY widgets_name;
