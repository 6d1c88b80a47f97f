CREATE INDEX CONCURRENTLY IF NOT EXISTS events_received_at ON events (received_at);
