ALTER TABLE events ADD received_at timestamptz NOT NULL DEFAULT now();
