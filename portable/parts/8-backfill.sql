--
-- Backfills
--
-- These are the extension's own routines: sql/1.2/4-backfill.sql has their rules.
--

-- Shared: CREATE FUNCTION coord_backfill_begin

-- Shared: CREATE FUNCTION coord_backfill_explain

-- Shared: CREATE FUNCTION coord_backfill_inputs

-- Shared: CREATE FUNCTION coord_backfill_outputs

-- Shared: CREATE FUNCTION coord_backfill_key

-- Shared: CREATE FUNCTION coord_backfill_probe

-- Shared: CREATE FUNCTION coord_backfill_next

-- Shared: CREATE FUNCTION coord_backfill_update

-- Shared: CREATE FUNCTION coord_backfill_repeats

-- Shared: CREATE FUNCTION coord_backfill_batch

-- Shared: GRANT EXECUTE ON FUNCTION coord_backfill_begin

-- Shared: CREATE OR REPLACE PROCEDURE coord_backfill
