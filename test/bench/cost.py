"""What an uncontended lock costs, against the stock call and the usual wrappers."""

from functools import partial

from measure import (Result, announced, connect, interleave, loop, one_core, pgbench,
                     pgbench_by_turns, seconds)

OURS = "coord_lock('account', {})"
BOUNDED = "coord_lock('account', {}, 10000)"
IN_FULL = "coord_lock('account', {}, 10000, 'exclusive', false, NULL, NULL, NULL)"
BARE = "pg_advisory_xact_lock({})"
STOCK = "pg_advisory_xact_lock(hashtextextended('account:' || {}, 0))"
WRAPPED = "wrapper_lock('account', {}::text, 10000)"

# The table is unlogged and has a row for each backend, which is the wrapper's best case.
WRAPPER = """
CREATE UNLOGGED TABLE wrapper_stats (
    scope text, pid int, acquired bigint, waited interval, PRIMARY KEY (scope, pid));
CREATE FUNCTION wrapper_lock(kind text, id text, timeout_ms int) RETURNS boolean AS $$
DECLARE
    started timestamptz := clock_timestamp();
    earlier text := current_setting('lock_timeout');
BEGIN
    PERFORM set_config('lock_timeout', timeout_ms::text, true);
    PERFORM pg_advisory_xact_lock(hashtextextended(kind || ':' || id, 0));
    PERFORM set_config('lock_timeout', earlier, true);
    INSERT INTO wrapper_stats AS s
        VALUES (kind, pg_backend_pid(), 1, clock_timestamp() - started)
        ON CONFLICT (scope, pid) DO UPDATE
        SET acquired = s.acquired + 1, waited = s.waited + excluded.waited;
    RETURN true;
END $$ LANGUAGE plpgsql
"""

# pgbench would take the "fleet" of a literal global:fleet for a variable.
VARIABLES = "\\set id random(1, 1000000000)\n\\set ws random(1, 100)\n"
DEFINE = ("-D", "root=global:fleet")
OUR_TREE = "coord_lock('sandbox', :id, 10000, within => ARRAY[:root, 'workspace:' || :ws])"
STOCK_TREE = ["pg_advisory_xact_lock_shared(hashtextextended(:root, 0))",
              "pg_advisory_xact_lock_shared(hashtextextended('workspace:' || :ws, 0))",
              "pg_advisory_xact_lock(hashtextextended('sandbox:' || :id, 0))"]


def microseconds_per_lock(conn, call, count):
    return seconds(conn, loop(f"PERFORM {call}", count)) / count * 1e6


def transaction(call):
    return f"BEGIN;\nSELECT {call};\nCOMMIT;"


def throughput(server, name, scripts, clients=1, rounds=5, protocol="prepared", **target):
    scripts = [VARIABLES + script for script in scripts]
    figures = [pgbench_by_turns(server, scripts, clients, 3, (*DEFINE, "-M", protocol))
               for _ in announced(name[:50], rounds)]
    return Result(name, "/s", *zip(*figures), **target)


def bare_key(server):
    with one_core(server):
        for name, call, protocol, options in [
                ("A transaction with a lock, prepared", BOUNDED, "prepared",
                 {"headline": True, "at_least": 0.95}),
                ("A transaction with a lock, unprepared", BOUNDED, "simple",
                 {"headline": True, "at_least": 0.9}),
                ("The same with every argument written out", IN_FULL, "simple", {})]:
            yield throughput(server, f"{name}, against a bare key",
                             [transaction(each.format(":id")) for each in (call, BARE)],
                             protocol=protocol, **options)


def hashed_name(server):
    with connect(server) as conn:
        ours, stock = interleave("loop", 41, *(
            partial(microseconds_per_lock, conn, call.format("i"), 30_000)
            for call in (OURS, STOCK)))
    yield Result("Lock and commit in a server-side loop, against a hashed name", "µs", ours, stock,
                 at_most=1.15)
    yield throughput(server, "A transaction with a lock, 4 clients, against a hashed name",
                     [transaction(call.format(":id")) for call in (OURS, STOCK)], 4,
                     at_least=0.95)
    with one_core(server):
        yield throughput(server, "Three levels, against three stock calls in one statement",
                         [transaction(OUR_TREE), transaction(", ".join(STOCK_TREE))],
                         at_least=0.95)


def wrappers(server):
    with connect(server) as conn:
        conn.execute(WRAPPER)
        ours, wrapped = interleave("wrapper", 5, *(
            lambda call=call: 1e6 / microseconds_per_lock(conn, call.format("i"), 20_000)
            for call in (OURS, WRAPPED)))
    yield Result("Server-side loop, against a PL/pgSQL wrapper with statistics", "/s",
                 ours, wrapped, at_least=2.5)
    yield throughput(server, "Over the wire, 4 clients, against that wrapper",
                     [transaction(call.format(":id")) for call in (OURS, WRAPPED)], 4,
                     at_least=2.5)

    recipe = "SET LOCAL lock_timeout = '10s';\n" + "".join(f"SELECT {c};\n" for c in STOCK_TREE)
    with one_core(server):
        yield throughput(server, "Three-level transaction, against the client recipe",
                         [f"BEGIN;\n{body}COMMIT;" for body in (f"SELECT {OUR_TREE};\n", recipe)],
                         at_least=1.5, headline=True)


def burst(server):
    own_sandbox = OUR_TREE.replace(":id", ":client_id")
    scripts = [f"BEGIN;\nSELECT {call};\n\\sleep 10 ms\nCOMMIT;"
               for call in (own_sandbox, "pg_advisory_xact_lock(1)")]
    for clients, target in ((32, 28), (64, 50)):
        name = f"{clients} clients holding 10 ms, own sandboxes, against one key"
        ours, one_key = interleave(name, 3, *(
            partial(pgbench, server, VARIABLES + script, clients, 2, DEFINE)
            for script in scripts))
        yield Result(name, "/s", ours, one_key, at_least=target, headline=clients == 32)
