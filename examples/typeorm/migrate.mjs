import { MigrationExecutor } from "typeorm";
import dataSource from "./data-source.mjs";

await dataSource.initialize();
try {
  // dataSource.runMigrations() would take another connection from the pool.
  const runner = dataSource.createQueryRunner();
  const executor = new MigrationExecutor(dataSource, runner);
  executor.transaction = "each";

  const client = await runner.connect();
  client.on("notice", (notice) => console.error(notice.message)); // Says who is migrating.
  // Traffic passes a migration that waits for a table, so it may wait for a minute.
  await runner.query("SELECT coord.coord_migrate_guard(lock_timeout_ms => 60000)");
  for (let attempt = 1; ; attempt++) {
    try {
      await executor.executePendingMigrations();
      break;
    } catch (error) {
      if (!["55P03", "40P01", "40001"].includes(error.code) || attempt === 3) throw error;
    }
  }
  await runner.query("SELECT coord.coord_migrate_release()"); // Waits for the indexes.
} finally {
  await dataSource.destroy(); // Frees the guard after an error.
}
