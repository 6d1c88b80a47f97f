// node ingest.mjs DIRECTORY: apply its migrations, then store each line of the input.
import { readdirSync, readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import pg from "pg";

const pool = new pg.Pool({
  connectionString: process.env.DATABASE_URL,
  statement_timeout: 60_000,
});

async function migrate(directory) {
  const client = await pool.connect();
  try {
    // DDL is paced under the guard, so a long lock timeout does not hold up ingest.
    await client.query("SELECT coord_migrate_guard(lock_timeout_ms => 120000)");
    for (const file of readdirSync(directory).sort()) {
      const { rows } = await client.query("SELECT coord_step_done($1) AS done", [file]);
      if (rows[0].done) continue;
      const sql = readFileSync(`${directory}/${file}`, "utf8");
      const concurrent = file.endsWith(".concurrently.sql");
      if (concurrent) await client.query(sql); // It cannot run in a transaction.
      await client.query("BEGIN");
      await client.query("SELECT coord_once($1)", [file]);
      if (!concurrent) await client.query(sql);
      await client.query("COMMIT");
    }
    await client.query("SELECT coord_migrate_release()"); // Waits for the indexes.
    client.release();
  } catch (error) {
    client.release(true); // Closing the connection rolls back and releases the guard.
    throw error;
  }
}

await migrate(process.argv[2]);
for await (const line of createInterface({ input: process.stdin })) {
  const { rows } = await pool.query("INSERT INTO events (body) VALUES ($1) RETURNING id", [line]);
  console.log(rows[0].id);
}
await pool.end();
