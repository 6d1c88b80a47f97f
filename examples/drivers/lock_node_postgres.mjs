import { setTimeout as sleep } from "node:timers/promises";

export async function withLock(client, scope, id, timeoutMs, work, attempts = 3) {
  const fn = Array.isArray(id) ? "coord_lock_many" : "coord_lock";
  for (;;) {
    try {
      await client.query("BEGIN");
      await client.query(`SELECT coord.${fn}($1, $2, $3)`, [scope, id, timeoutMs]);
      const result = await work();
      await client.query("COMMIT");
      return result;
    } catch (error) {
      await client.query("ROLLBACK").catch(() => {});
      const retry = error.constraint === "coord_lock_timeout"
        || ["40001", "40P01"].includes(error.code);
      if (!retry || --attempts <= 0) throw error;
    }
    await sleep(Math.random() * 100);
  }
}
