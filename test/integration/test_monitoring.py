"""coord_metrics(), and the files in monitoring/ with the real programs."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import urllib.parse
import urllib.request

import pytest
import yaml

from cluster import free_port, private_directory, spawn
from harness import Database, wait_until
from installation import CHECKOUT
from online_ddl import (BLOCK, GATE, TOO_LONG, create_tables, jobs, migrator, wait_behind,
                        wait_failed)

MONITORING = CHECKOUT / "monitoring"
ODD_SCOPE = 'a "b" \\n \n; é'
GRAFANA_VARIABLES = {"$instance": ".*", "$database": ".*", "$scope": ".*",
                     "$__rate_interval": "5m"}


def promtool(*args, **options):
    result = subprocess.run(["promtool", *args], cwd=MONITORING, capture_output=True, **options)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


def series(name, **labels):
    return frozenset({"__name__": name, **{k: v for k, v in labels.items() if v}}.items())


def metrics(session):
    samples = {}
    for name, labels, value in re.findall(r"^(\w+)(?:{(.*)})? (\S+)$",
                                          session.one("SELECT coord_metrics()"), re.M):
        pairs = re.findall(r'(\w+)=("(?:\\.|[^"])*")', labels)
        key = series(name, **{label: json.loads(quoted) for label, quoted in pairs})
        assert key not in samples
        samples[key] = float(value)
    return samples


def make_traffic(db, scope):
    """Leaves 1 lock held and 1 call waiting, after 2 holds, 1 timeout and 3 busy calls."""
    holder, waiter = db.connect(), db.connect()
    holder.run("SELECT coord_lock_many(%s, '{1, 2}'::int[]), pg_sleep(0.01)", scope)
    holder.run("SELECT coord_lock(%s, 'secret', session => true)", scope)
    waiter.run("SELECT coord_try_lock(%s, 'secret', ms) FROM unnest('{0,0,0,20}'::int[]) ms", scope)
    waiter.start("SELECT coord_lock(%s, 'secret', -1) WHERE random() < 1", scope)
    db.wait_blocked(waiter)


def make_jobs(db):
    """Leaves 1 job failed, 1 paused, 1 running but blocked, and 2 pending behind that one."""
    create_tables(db).admin.run(TOO_LONG)
    session, gate = migrator(db), db.connect()
    session.run(f"{BLOCK}; CREATE INDEX ON orders (note)")
    wait_failed(db)
    gate.run(GATE)
    session.run(f"{BLOCK}; CREATE INDEX ON early (day gated_ops)")
    db.admin.run("SELECT pg_cancel_backend(%s)", wait_behind(db, gate))
    wait_until(lambda: [job.state for job in jobs(db)] == ["failed", "paused"])
    session.run(BLOCK + "; CREATE INDEX ON late (day gated_ops)" * 3)
    wait_behind(db, gate)


def test_metrics_count_the_jobs_by_state(db):
    make_jobs(db)
    samples = metrics(db.admin)
    counts, ages = ([samples[series(name, database=db.name, state=state)]
                     for state in ("pending", "running", "paused", "failed")]
                    for name in ("dbcoord_ddl_jobs", "dbcoord_oldest_ddl_job_seconds"))
    assert counts == [2, 1, 1, 1]
    assert 0 < max(ages[:2]) < ages[2] < ages[3]
    assert samples[series("dbcoord_blocked_ddl_jobs", database=db.name)] == 1


def test_metrics_agree_with_the_views(db):
    make_traffic(db, ODD_SCOPE)
    row = db.admin.row("SELECT * FROM coord_stats WHERE datname = current_database()")
    samples = metrics(db.admin)

    def value(name, **labels):
        return samples[series(f"dbcoord_{name}", database=db.name, scope=ODD_SCOPE, **labels)]

    expected = dict(holding=1, waiting=1, acquired_total=3, contended_total=0, timeouts_total=1,
                    busy_total=3, rejected_total=0, deadlocks_total=0, errors_total=0,
                    wait_seconds_count=1, wait_seconds_sum=row.total_wait_time / 1000,
                    hold_seconds_count=2, hold_seconds_sum=row.total_hold_time / 1000)
    assert {name: value(name) for name in expected} == pytest.approx(expected)
    assert [value("wait_seconds_bucket", le=le) for le in ("0.016384", "+Inf")] == [0, 1]
    assert value("oldest_hold_seconds") >= row.oldest_hold_time / 1000 >= 0.02
    assert 0 < row.oldest_wait_time / 1000 <= value("oldest_wait_seconds") < 180
    assert "secret" not in str(samples)


@pytest.mark.parametrize("encoding", ["UTF8", "SQL_ASCII", "LATIN1"])
def test_promtool_accepts_any_scope(make_db, encoding):
    db, raw = make_db(f"ENCODING {encoding}"), make_db("ENCODING SQL_ASCII")
    session = db.connect(client_encoding="UTF8")
    session.run("SELECT coord_lock(%s, 1), coord_lease_acquire(%s, 1, 'me', 1e6)",
                ODD_SCOPE, ODD_SCOPE)
    raw.admin.run(r"SELECT coord_lock(E'bad \xff', 1) WHERE random() < 1")
    promtool("check", "metrics", input=session.one("SELECT coord_metrics()").encode())
    samples = metrics(session)
    assert samples[series("dbcoord_leases", database=db.name, scope=ODD_SCOPE)] == 1
    assert samples[series("dbcoord_acquired_total", database=raw.name, scope=r"bad \xff")] == 1


def test_every_alert_fires_in_its_unit_test():
    promtool("test", "rules", "alerts_test.yml")
    tests = yaml.safe_load((MONITORING / "alerts_test.yml").read_text())["tests"]
    assert {rule["alert"] for rule in alert_rules()} == {
        case["alertname"] for test in tests for case in test["alert_rule_test"]
        if case.get("exp_alerts")}


def alert_rules():
    return yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]


def dashboard_expressions():
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    for variable in dashboard["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        yield f'{selector} unless on ({label}) vector(0)'  # The series that have the label.
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            yield re.sub(r"\$\w+", lambda name: GRAFANA_VARIABLES[name[0]], target["expr"])


@contextlib.contextmanager
def prometheus_for(db, role):
    """The shipped files, with our addresses and a faster pace. Yields a PromQL function."""
    directory = private_directory()
    exporter, prometheus = (f"127.0.0.1:{free_port()}" for _ in range(2))
    for name in "sql-exporter.yml", "prometheus.yml", "alerts.yml":
        text = (MONITORING / name).read_text().replace("127.0.0.1:9237", exporter)
        text = text.replace("scrape_interval: 15s", "scrape_interval: 500ms")
        text = text.replace("interval: 15s", "interval: 300ms").replace("///app", f"///{db.name}")
        (directory / name).write_text(text)
        (directory / name).chmod(0o644)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query(expression):
        url = f"http://{prometheus}/api/v1/query?query={urllib.parse.quote(expression)}"
        with opener.open(url) as response:
            return {frozenset(row["metric"].items()): float(row["value"][1])
                    for row in json.load(response)["data"]["result"]}

    def scraped():
        with contextlib.suppress(OSError):
            return query("dbcoord_scope_capacity")

    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, directory)
        for command in (
                ["prometheus-sql-exporter", "-config.file=sql-exporter.yml",
                 f"-web.listen-address={exporter}"],
                ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data",
                 f"--web.listen-address={prometheus}"]):
            process = spawn(command, directory / "log", db.env(role))
            stack.callback(process.wait)
            stack.callback(process.kill)
        stack.callback(lambda: print((directory / "log").read_text()[-3000:]))
        wait_until(scraped)
        yield query


def test_prometheus_scrapes_the_exporter(make_server):
    server = make_server()
    db, elsewhere = Database(server), Database(server)
    make_traffic(elsewhere, ODD_SCOPE)
    make_jobs(db)
    db.admin.run("SELECT coord_lease_acquire('job', 1, 'me', 1e6)")

    def comparable(samples):
        """Ages go on rising, and Prometheus adds the target's labels."""
        return {frozenset(pair for pair in key if pair[0] not in ("job", "instance")):
                value > 0 if "oldest" in dict(key)["__name__"] else round(value, 6)
                for key, value in samples.items()}

    role = db.role("IN ROLE pg_read_all_stats")
    with prometheus_for(db, role) as query:
        everything = '{__name__=~"dbcoord_.*"}'
        wait_until(lambda: query("dbcoord_leases") and query("dbcoord_blocked_ddl_jobs"))
        assert comparable(query(everything)) == comparable(metrics(db.admin))

        make_traffic(db, "account")
        wait_until(lambda: query('dbcoord_waiting{scope="account"} == 1'))
        db.admin.run("SELECT coord_lock('account', 1), coord_try_lock('account', 'secret', 1)"
                     " WHERE random() < 1")
        wait_until(lambda: comparable(query(everything)) == comparable(metrics(db.admin)))
        for expression in dashboard_expressions():
            wait_until(lambda: not all(map(math.isnan, query(expression).values())))
        for rule in alert_rules():
            query(rule["expr"])
            for selector in re.findall(r"\b(?:dbcoord_\w+|sql_\w+|up)(?:{.*?})?", rule["expr"]):
                assert query(selector), selector

        [stale] = [rule["expr"] for rule in alert_rules() if rule["alert"] == "DbcoordMetricsStale"]
        assert not query(stale)
        db.admin.run("REVOKE SELECT ON coord_stats FROM PUBLIC")
        wait_until(lambda: query(stale))
