-- migrate:up
CREATE TABLE widgets (id bigserial PRIMARY KEY, name text NOT NULL);
INSERT INTO widgets (name) VALUES ('first');

-- migrate:down
DROP TABLE widgets;
