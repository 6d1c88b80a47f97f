--
-- Backfills
--

-- Shared: CREATE PROCEDURE coord_backfill
