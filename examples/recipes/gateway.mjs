// PUT /, /WORKSPACE or /WORKSPACE/SANDBOX stores the settings of that level.
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import pg from "pg";

const BOUND_MS = Number(process.env.BOUND_MS ?? 10_000);
const LEGACY_KEY = 7421; // The previous release calls pg_advisory_lock(7421) for every change.

const pool = new pg.Pool({
  connectionString: process.env.DATABASE_URL,
  connectionTimeoutMillis: BOUND_MS,
});
// A lost connection fails its query; unheard, these events would also end the process.
pool.on("error", console.error).on("connect", (client) => client.on("error", console.error));

function lockFor(workspace, sandbox) {
  if (sandbox) return ["sandbox", sandbox, ["global:fleet", `workspace:${workspace}`]];
  if (workspace) return ["workspace", workspace, ["global:fleet"]];
  return ["global", "fleet", []];
}

async function change([scope, id, within], work) {
  const deadline = performance.now() + BOUND_MS; // The wait for a connection counts too.
  const client = await pool.connect().catch(console.error);
  if (!client) return 503;
  try {
    await client.query("BEGIN");
    await client.query("SELECT coord_lock($1, $2, $3, within => $4, legacy_key => $5)",
      [scope, id, Math.max(deadline - performance.now(), 0), within, LEGACY_KEY]);
    await work(client);
    await client.query("COMMIT");
    return 204;
  } catch (error) {
    await client.query("ROLLBACK").catch(() => {});
    console.error(error.code, error.constraint, error.message, error.detail);
    return ["55P03", "40001", "40P01"].includes(error.code) ? 503 : 500;
  } finally {
    client.release();
  }
}

const server = createServer(async (request, response) => {
  if (request.method !== "PUT") return response.writeHead(405, { Allow: "PUT" }).end();
  const body = await text(request).catch(() => null);
  if (body === null) return;
  const [, workspace, sandbox] = request.url.split("/");
  const status = await change(lockFor(workspace, sandbox), (client) =>
    client.query("INSERT INTO settings (path, body) VALUES ($1, $2)", [request.url, body]));
  response.writeHead(status, status === 503 ? { "Retry-After": 1 } : {}).end();
});
server.listen(process.env.PORT ?? 8080, "127.0.0.1", () =>
  console.log("listening on", server.address().port));
