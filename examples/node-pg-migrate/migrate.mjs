import { PG_MIGRATE_LOCK_ID, runner } from "node-pg-migrate";
import pg from "pg";

const client = new pg.Client(process.env.DATABASE_URL);
client.on("notice", (notice) => console.error(notice.message)); // Says who is migrating.
await client.connect();
try {
  await client.query("SELECT coord_migrate_guard(legacy_key => $1)", [PG_MIGRATE_LOCK_ID]);
  await runner({
    dbClient: client,
    dir: "migrations",
    migrationsTable: "pgmigrations",
    direction: "up",
  });
} finally {
  await client.end(); // Releases the guard.
}
