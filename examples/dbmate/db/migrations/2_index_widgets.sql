-- migrate:up transaction:false
CREATE INDEX CONCURRENTLY IF NOT EXISTS widgets_name ON widgets (name);

-- migrate:down transaction:false
DROP INDEX CONCURRENTLY widgets_name;
