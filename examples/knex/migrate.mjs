import createKnex from "knex";

let connections = 0;
const knex = createKnex({
  client: "pg",
  connection: process.env.DATABASE_URL,
  migrations: { directory: "migrations", loadExtensions: [".mjs"] },
  // A pool of one keeps the migrations on the connection that holds the guard.
  pool: {
    min: 1,
    max: 1,
    afterCreate(client, done) {
      client.on("notice", (notice) => console.error(notice.message)); // Says who is migrating.
      if (++connections === 1) return done();
      client.end(() => done(new Error("the connection that held the guard was lost")));
    },
  },
});

try {
  // Traffic passes a migration that waits for a table, so it may wait for a minute.
  await knex.raw("SELECT coord.coord_migrate_guard(lock_timeout_ms => 60000)");

  // Knex's own lock is a row, which a killed replica leaves set. Freeing it is safe only
  // if every replica takes the guard, so leave these two lines out of the first such release.
  await knex.migrate.list(); // Creates the row's table.
  await knex.migrate.forceFreeMigrationsLock();

  for (let attempt = 1; ; attempt++) {
    try {
      await knex.migrate.latest();
      break;
    } catch (error) {
      if (!["55P03", "40P01", "40001"].includes(error.code) || attempt === 3) throw error;
    }
  }
  await knex.raw("SELECT coord.coord_migrate_release()"); // Waits for the indexes.
} finally {
  await knex.destroy(); // Frees the guard after an error.
}
