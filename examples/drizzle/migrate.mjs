import { drizzle } from "drizzle-orm/node-postgres";
import { migrate } from "drizzle-orm/node-postgres/migrator";
import pg from "pg";

// A client, and not a pool, keeps the migrations on the connection that holds the guard.
const client = new pg.Client(process.env.DATABASE_URL);
client.on("notice", (notice) => console.error(notice.message)); // Says who is migrating.
await client.connect();
try {
  // Traffic passes a migration that waits for a table, so it may wait for a minute.
  await client.query("SELECT coord.coord_migrate_guard(lock_timeout_ms => 60000)");
  for (let attempt = 1; ; attempt++) {
    try {
      await migrate(drizzle(client), { migrationsFolder: "drizzle" });
      break;
    } catch (error) {
      // Drizzle wraps the driver's error.
      if (!["55P03", "40P01", "40001"].includes(error.cause?.code) || attempt === 3) throw error;
    }
  }
  await client.query("SELECT coord.coord_migrate_release()"); // Waits for the indexes.
} finally {
  await client.end(); // Frees the guard after an error.
}
