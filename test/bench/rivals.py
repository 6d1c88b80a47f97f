"""Session locks beside Redis, and leases beside a hand-written table and etcd."""

import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import time
from functools import partial

from cluster import free_port, private_directory, spawn
from measure import Result, connect, interleave, pgbench

LOOPBACK = "127.0.0.1"
ID = "\\set id random(1, 1000)\n"
SESSION_LOCK = "SELECT coord_lock('job', :id, session => true);\nSELECT coord_unlock('job', :id);"
REDIS_UNLOCK = ("if redis.call('get', KEYS[1]) == ARGV[1] then"
                " return redis.call('del', KEYS[1]) end return 0")
LEASE = """SELECT coord_lease_acquire('job', :id, 'me', 30000) AS token \\gset
SELECT coord_lease_release(:token);"""
TABLE = """CREATE TABLE leases (
    name text PRIMARY KEY, owner text, token bigserial, expires_at timestamptz)"""
TABLE_LEASE = """INSERT INTO leases AS l (name, owner, expires_at)
    VALUES (:id, 'me', clock_timestamp() + interval '30 s')
    ON CONFLICT (name) DO UPDATE
    SET owner = excluded.owner, token = excluded.token, expires_at = excluded.expires_at
    WHERE l.expires_at < clock_timestamp() RETURNING token \\gset
DELETE FROM leases WHERE name = :id AND token = :token;"""


@contextlib.contextmanager
def service(command):
    """Run command(port, directory) until the block ends, and yield the port."""
    directory, port = private_directory(), free_port()
    process = spawn(command(port, directory), directory / "log", {"PATH": os.environ["PATH"]})
    try:
        while True:
            with socket.socket() as probe:
                if probe.connect_ex((LOOPBACK, port)) == 0:
                    break
            assert process.poll() is None, (directory / "log").read_text()
            time.sleep(0.05)
        yield port
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(directory)


def redis_cycles(port):
    def rate(*command):
        output = subprocess.check_output(
            ["redis-benchmark", "-h", LOOPBACK, "-p", str(port), "-c", "1", "-n", "15000",
             "-r", "1000000", "-q", *command], text=True)
        return float(re.search(r"([\d.]+) requests per second", output)[1])

    return 1 / (1 / rate("SET", "job:__rand_int__", "me", "NX", "PX", "30000")
                + 1 / rate("EVAL", REDIS_UNLOCK, "1", "job:__rand_int__", "me"))


def redis(server):
    with service(lambda port, directory: ["redis-server", "--bind", LOOPBACK, "--port", str(port),
                                          "--dir", directory, "--save", ""]) as port:
        yield Result("Session lock and unlock on loopback, against Redis", "/s", *interleave(
            "Redis", 5, partial(pgbench, server, ID + SESSION_LOCK, args=("-h", LOOPBACK)),
            partial(redis_cycles, port)))


def etcd_command(port, directory):
    client, peer = (f"http://{LOOPBACK}:{number}" for number in (port, free_port()))
    return ["etcd", "--data-dir", directory / "data", "--initial-cluster", f"default={peer}",
            "--listen-client-urls", client, "--advertise-client-urls", client,
            "--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer]


def cycles_per_second(cycle):
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < 1:
        cycle()
        count += 1
    return count / elapsed


def leases(server):
    with connect(server) as conn:
        conn.execute(TABLE)
    yield Result("Lease acquire and release, against a hand-written table", "/s", *interleave(
        "leases", 21, *(partial(pgbench, server, ID + script, args=("-h", LOOPBACK))
                        for script in (LEASE, TABLE_LEASE))), at_least=0.9)

    with service(etcd_command) as port, connect(server, host=LOOPBACK) as conn, \
            contextlib.closing(http.client.HTTPConnection(LOOPBACK, port)) as gateway:
        def etcd(path, **body):
            gateway.request("POST", f"/v3/{path}", json.dumps(body).encode())
            return json.load(gateway.getresponse())

        def ours():
            [token] = conn.execute("SELECT coord_lease_acquire('job', 0, 'me', 30000)").fetchone()
            conn.execute("SELECT coord_lease_release(%s)", [token])

        def theirs():
            etcd("lock/unlock", key=etcd("lock/lock", name="am9i", lease=lease)["key"])

        lease = etcd("lease/grant", TTL=600)["ID"]
        yield Result("The same from Python, against etcd's lock", "/s", *interleave(
            "etcd", 5, *(partial(cycles_per_second, cycle) for cycle in (ours, theirs))),
            at_least=1)
