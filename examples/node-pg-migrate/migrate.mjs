import { PG_MIGRATE_LOCK_ID, runner } from "node-pg-migrate";
import pg from "pg";

const client = new pg.Client(process.env.DATABASE_URL);
client.on("notice", (notice) => console.error(notice.message)); // Says who is migrating.
await client.connect();
try {
  // Traffic passes a migration that waits for a table, so it may wait for a minute.
  await client.query("SELECT coord.coord_migrate_guard(lock_timeout_ms => 60000, legacy_key => $1)",
    [PG_MIGRATE_LOCK_ID]);
  for (let attempt = 1; ; attempt++) {
    try {
      await runner({
        dbClient: client,
        dir: "migrations",
        migrationsTable: "pgmigrations",
        direction: "up",
        noLock: true, // The guard holds its key.
      });
      break;
    } catch (error) {
      if (!["55P03", "40P01", "40001"].includes(error.code) || attempt === 3) throw error;
      await client.query("ROLLBACK");
    }
  }
  await client.query("SELECT coord.coord_migrate_release()"); // Waits for the indexes.
} finally {
  await client.end(); // Frees the guard after an error.
}
