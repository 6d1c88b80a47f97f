\echo Use "ALTER EXTENSION dbcoord UPDATE TO '1.2'" to load this file. \quit

-- A new installation runs every script from 1.0 on, so it cannot differ from an
-- updated one.
--
-- It runs as a superuser, in a schema where the installer may have put anything.
-- So it qualifies each name that an overload could capture, and calls none of our
-- own functions that takes an argument.
