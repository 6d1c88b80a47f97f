"""Random histories on real connections, compared with model.py after every step.

MODEL_EXAMPLES sets the number of histories, and makes them differ from run to run.
"""

import itertools
import os
from collections import Counter

import psycopg
import pytest
from hypothesis import HealthCheck, settings, strategies as st
from hypothesis.stateful import (RuleBasedStateMachine, invariant, precondition, rule,
                                 run_state_machine_as_test)

import model
from harness import PATIENCE, Session, raises, wait_until
from model import GUARD, IS, IX, LEGACY, LEGACY_KEY, S, X, Call, key_of

EXAMPLES = int(os.environ.get("MODEL_EXAMPLES", 0))
CONNECTIONS = 3
IDS = {"fleet": ["all"], "workspace": ["1", "2"], "sandbox": ["1", "2", "3"]}
NAMES = [f"{scope}:{id}" for scope, ids in IDS.items() for id in ids]
SEMAPHORES = ["workspace:1", "sandbox:1"]
GUARDS = ["app", "reports"]
COUNTERS = ["holding", "waiting", "acquired", "contended", "timeouts", "busy", "rejected",
            "deadlocks", "errors"]
SERVER_MODES = {"ExclusiveLock": X, "ShareLock": S, "RowExclusiveLock": IX, "RowShareLock": IS}

VIEWS = """
SELECT (SELECT json_agg(json_build_array(pid, classid::bigint << 32 | objid::bigint, mode, granted))
        FROM pg_locks JOIN pg_database d ON d.oid = database
        WHERE locktype = 'advisory' AND datname = current_database()) AS server,
       (SELECT json_agg(json_build_array(
                   pid, COALESCE(key_class::bigint << 32 | (key & 4294967295), key), mode, granted,
                   scope || ':' || id || COALESCE('#' || permit, ''), session, hold_count))
        FROM coord_locks WHERE datname = current_database()) AS ours,
       (SELECT json_agg(s) FROM coord_stats s WHERE datname = current_database()) AS stats"""
OWN_STATE = """
SELECT extract(epoch FROM current_setting('lock_timeout')::interval) * 1000,
       coalesce(current_setting('dbcoord.pace_ddl', true)::boolean, false),
       array(SELECT coord_held(split_part(name, ':', 1), split_part(name, ':', 2), mode)
             FROM unnest(%s::text[]) name, unnest(%s::text[]) mode ORDER BY name, mode)"""

choices = st.data()
flags = st.booleans()
modes = st.sampled_from([X, S])
short_timeouts = st.sampled_from([0, 1])
long_timeouts = st.sampled_from([100_000, 200_000, 300_000])


@st.composite
def requests(draw):
    """Scope, ids, mode, session, within and legacy. An id or a parent may come twice."""
    scope = draw(st.sampled_from(list(IDS)))
    ids = draw(st.lists(st.sampled_from(IDS[scope]), min_size=1, max_size=3))
    parents = [name for name in NAMES if name not in [f"{scope}:{id}" for id in ids]]
    within = draw(st.lists(st.sampled_from(parents), max_size=2))
    return scope, ids, draw(modes), draw(flags), within, draw(flags)


@st.composite
def permit_requests(draw):
    """Name, permits, session and within."""
    name = draw(st.sampled_from(SEMAPHORES + SEMAPHORES[:1] * 3))
    within = draw(st.lists(st.sampled_from([other for other in NAMES if other != name]),
                           max_size=1))
    return name, draw(st.sampled_from([1, 1, 2, 3])), draw(flags), within


def permit_statement(request, timeout):
    name, permits, session, within = request
    return ("SELECT coord_try_semaphore_acquire(%s, %s::text, %s, %s, %s, %s::text[])"
            " WHERE random() < 1", *name.split(":"), permits, timeout, session, within)


def lock_statement(request, timeout, trying=False):
    scope, ids, mode, session, within, legacy = request
    many = len(ids) > 1
    function = f"coord{'_try' * trying}_lock{'_many' * many}"
    return (f"SELECT {function}(%s, %s::text{'[]' * many}, %s, %s, %s, %s::text[], %s)"
            " WHERE random() < 1", scope, ids if many else ids[0], timeout, mode, session, within,
            LEGACY_KEY if legacy else None)


def lock_call(request):
    scope, ids, *rest = request
    return Call.lock([f"{scope}:{id}" for id in ids], *rest)


def usable(connection):
    return not connection.failed


def in_transaction(connection):
    return bool(connection.saved)


def in_good_transaction(connection):
    return in_transaction(connection) and usable(connection)


def idle(connection):
    return not connection.saved


def has_savepoint(connection):
    return len(connection.saved) > 1


def has_good_savepoint(connection):
    return has_savepoint(connection) and usable(connection)


def empty_handed(connection):
    return usable(connection) and not connection.calls


def when_some(condition):
    return precondition(lambda machine: machine.candidates(condition))


class Machine(RuleBasedStateMachine):
    def __init__(self, db):
        super().__init__()
        self.db, self.admin = db, db.admin
        self.model = model.Server(CONNECTIONS)
        self.sessions = [self.connect() for _ in range(CONNECTIONS)]
        self.gids = (f"{db.name}_{n}" for n in itertools.count())
        self.pending = None  # the Future of the call that waits
        self.last = 0  # the number of the connection that last did something
        self.admin.run("SET jit = off; SELECT coord_stats_reset()")

    def connect(self):
        # However slow the machine, a short wait must end by its timeout.
        return Session(self.db.dsn(), options="-c deadlock_timeout=1h -c jit=off")

    def end(self, session):
        self.admin.run("SELECT pg_terminate_backend(%s)", session.pid)
        self.db.wait_gone(session)
        with session.conn.lock:
            session.close()

    def teardown(self):
        for session in self.sessions:
            self.end(session)
        for [gid] in self.admin.all(
                "SELECT gid FROM pg_prepared_xacts WHERE database = current_database()"):
            self.admin.run(f"ROLLBACK PREPARED '{gid}'")

    def candidates(self, condition):
        return [number for number, connection in enumerate(self.model.connections)
                if connection is not self.model.waiter and condition(connection)]

    def pick(self, data, condition=usable):
        """The last connection is the likeliest, so that its state grows deep."""
        numbers = self.candidates(condition)
        number = data.draw(st.sampled_from(numbers + [self.last] * 2 * (self.last in numbers)),
                           "connection")
        self.last = number
        return self.model.connections[number], self.sessions[number]

    def pick_lock(self, data, connection, names):
        """Mostly one that the connection holds."""
        every = [(name, mode) for name in names for mode in (X, S)]
        held = [lock for lock in every if lock in connection.locks()]
        return data.draw(st.sampled_from(held * len(every) + every), "lock")

    def expect(self, connection, session, statement, granted, reason):
        """With no reason, a refusal is the result false."""
        if granted or not reason:
            assert session.one(*statement) is granted
        else:
            with raises("55P03", reason):
                session.run(*statement)
            connection.fail()

    # Locks

    @when_some(usable)
    @rule(data=choices, request=requests(), timeout=short_timeouts)
    def lock(self, data, request, timeout):
        connection, session = self.pick(data)
        granted = self.model.request(connection, lock_call(request), timeout)
        self.expect(connection, session, lock_statement(request, timeout), granted,
                    "coord_lock_timeout")

    @when_some(usable)
    @rule(data=choices, request=requests(), timeout=short_timeouts)
    def try_lock(self, data, request, timeout):
        connection, session = self.pick(data)
        granted = self.model.request(connection, lock_call(request), timeout)
        assert session.one(*lock_statement(request, timeout, trying=True)) is granted

    @precondition(lambda self: not self.pending and self.candidates(empty_handed))
    @rule(data=choices, request=requests())
    def lock_patiently(self, data, request):
        connection, session = self.pick(data, empty_handed)
        if self.model.request(connection, lock_call(request), -1):
            assert session.one(*lock_statement(request, -1)) is True
        else:
            self.pending = session.start(*lock_statement(request, -1))

    @precondition(lambda self: self.pending)
    @rule(terminate=flags)
    def interrupt_waiter(self, terminate):
        number = self.model.connections.index(self.model.waiter)
        self.model.interrupt()
        self.admin.run(f"SELECT pg_{'terminate' if terminate else 'cancel'}_backend(%s)",
                       self.sessions[number].pid)
        with pytest.raises(psycopg.OperationalError,
                           match="administrator command" if terminate else "user request"):
            self.pending.result(PATIENCE)
        self.pending = None
        if terminate:
            self.replace(number)

    @when_some(usable)
    @rule(data=choices)
    def unlock(self, data):
        connection, session = self.pick(data)
        name, mode = self.pick_lock(data, connection, NAMES)
        released = session.one("SELECT coord_unlock(%s, %s::text, %s)", *name.split(":"), mode)
        assert released is connection.unlock((name, mode))

    @when_some(usable)
    @rule(data=choices)
    def unlock_all(self, data):
        connection, session = self.pick(data)
        assert session.one("SELECT coord_unlock_all()") == connection.unlock_all()

    # Permits

    @when_some(usable)
    @rule(data=choices, request=permit_requests(), timeout=short_timeouts)
    def try_permit(self, data, request, timeout):
        connection, session = self.pick(data)
        number = session.one(*permit_statement(request, timeout))
        granted = self.model.request(connection, Call.permit(*request, lambda: number), timeout)
        assert granted is (number is not None)

    @precondition(lambda self: not self.pending and self.candidates(empty_handed))
    @rule(data=choices, request=permit_requests())
    def permit_patiently(self, data, request):
        connection, session = self.pick(data, empty_handed)
        future = session.start(*permit_statement(request, -1))
        call = Call.permit(*request, lambda: future.result(PATIENCE))
        if not self.model.request(connection, call, -1):
            self.pending = future

    @when_some(usable)
    @rule(data=choices, name=st.sampled_from(SEMAPHORES))
    def release_permit(self, data, name):
        connection, session = self.pick(data)
        released = session.one("SELECT coord_semaphore_release(%s, %s::text)", *name.split(":"))
        assert released is connection.release_permit(name)

    # Guards and settings

    @when_some(usable)
    @rule(data=choices, name=st.sampled_from(GUARDS), timeout=short_timeouts,
          lock_timeout=long_timeouts, for_session=flags, legacy=flags, trying=flags)
    def guard(self, data, name, timeout, lock_timeout, for_session, legacy, trying):
        connection, session = self.pick(data)
        if self.pending:  # The guard's waiter might have to give way to it.
            timeout = 0
        statement = (f"SELECT coord{'_try' * trying}_migrate_guard(%s, %s, %s, 0, %s, %s)"
                     " WHERE random() < 1",
                     name, timeout, lock_timeout, for_session, LEGACY_KEY if legacy else None)
        call = Call.guard(name, for_session, legacy, lock_timeout)
        if for_session and connection.session_calls(call.targets[0]):
            with raises("55006", "coord_guard_held"):
                session.run(*statement)
            connection.fail()
        else:
            granted = self.model.request(connection, call, timeout)
            self.expect(connection, session, statement, granted,
                        None if trying else "coord_guard_timeout")

    @when_some(usable)
    @rule(data=choices, name=st.sampled_from(GUARDS))
    def release_guard(self, data, name):
        connection, session = self.pick(data)
        released = session.one("SELECT coord_migrate_release(%s)", name)
        assert released is connection.unlock((f"{GUARD}:{name}", X))

    @when_some(usable)
    @rule(data=choices, value=st.sampled_from([None, 400_000, 500_000]))
    def set_lock_timeout(self, data, value):
        connection, session = self.pick(data)
        session.run(f"SET lock_timeout = {value}" if value else "RESET lock_timeout")
        connection.set_timeout(value)

    # Stock advisory locks

    # Whether a stock try may pass a waiter depends on the server's version.
    @precondition(lambda self: not self.pending)
    @when_some(usable)
    @rule(data=choices, name=st.sampled_from([LEGACY, *NAMES]), mode=modes)
    def stock_lock(self, data, name, mode):
        connection, session = self.pick(data)
        granted = session.one(
            f"SELECT pg_try_advisory_lock{'_shared' * (mode == S)}(%s::bigint)", key_of(name))
        assert granted is self.model.request(connection, Call.advisory(name, mode), 0)

    @when_some(usable)
    @rule(data=choices)
    def stock_unlock(self, data):
        connection, session = self.pick(data)
        name, mode = self.pick_lock(data, connection, [LEGACY, f"{GUARD}:app", *NAMES])
        released = session.one(
            f"SELECT pg_advisory_unlock{'_shared' * (mode == S)}(%s::bigint)", key_of(name))
        assert released is connection.stock_unlock((name, mode))

    @when_some(usable)
    @rule(data=choices, discard=flags)
    def stock_unlock_all(self, data, discard):
        connection, session = self.pick(data)
        connection.keep(lambda call: not call.session)
        if discard and idle(connection):
            session.run("DISCARD ALL")
            connection.set_timeout(None)
        else:
            session.run("SELECT pg_advisory_unlock_all()")

    # Transactions and connections

    @when_some(usable)
    @rule(data=choices)
    def begin_or_savepoint(self, data):
        connection, session = self.pick(data)
        connection.open_level()
        level = len(connection.saved)
        session.run("BEGIN" if level == 1 else f"SAVEPOINT level_{level}")

    @when_some(idle)
    @rule(data=choices)
    def begin_with_savepoint(self, data):
        connection, session = self.pick(data, idle)
        session.run("BEGIN; SAVEPOINT level_2")
        connection.open_level()
        connection.open_level()

    @when_some(has_good_savepoint)
    @rule(data=choices)
    def release_savepoint(self, data):
        connection, session = self.pick(data, has_good_savepoint)
        level = data.draw(st.integers(2, len(connection.saved)), "level")
        session.run(f"RELEASE level_{level}")
        connection.close_level(level)

    @when_some(has_savepoint)
    @rule(data=choices)
    def rollback_to(self, data):
        connection, session = self.pick(data, has_savepoint)
        level = data.draw(st.integers(2, len(connection.saved)), "level")
        session.run(f"ROLLBACK TO level_{level}")
        connection.undo_level(level)

    @when_some(in_transaction)
    @rule(data=choices, commit=flags)
    def end_transaction(self, data, commit):
        connection, session = self.pick(data, in_transaction)
        session.run("COMMIT" if commit else "ROLLBACK")
        if connection.failed or not commit:
            connection.undo_level(1)
        connection.close_level(1)

    @when_some(usable)
    @rule(data=choices)
    def error(self, data):
        connection, session = self.pick(data)
        with raises("22012"):
            session.run("SELECT 1 / 0")
        connection.fail()

    @precondition(lambda self: len(self.model.prepared) < 2)
    @when_some(in_good_transaction)
    @rule(data=choices)
    def prepare(self, data):
        connection, session = self.pick(data, in_good_transaction)
        gid = next(self.gids)
        if self.model.prepare(connection, gid):
            session.run(f"PREPARE TRANSACTION '{gid}'")
        else:
            with raises("0A000"):
                session.run(f"PREPARE TRANSACTION '{gid}'")

    @precondition(lambda self: self.model.prepared)
    @rule(verb=st.sampled_from(["COMMIT", "ROLLBACK"]))
    def finish_prepared(self, verb):
        gid, _ = self.model.prepared.popitem()
        self.admin.run(f"{verb} PREPARED '{gid}'")

    @rule(data=choices, politely=flags)
    def disconnect(self, data, politely):
        connection, session = self.pick(data, lambda connection: True)
        if politely:
            session.close()
            self.db.wait_gone(session)
        else:
            self.end(session)
        self.replace(self.sessions.index(session))

    def replace(self, number):
        self.db.wait_gone(self.sessions[number])
        self.sessions[number].close()
        self.sessions[number] = self.connect()
        self.model.connections[number] = model.Connection()

    # What must hold after every step

    def number(self, pid):
        return None if pid is None else [session.pid for session in self.sessions].index(pid)

    def views(self):
        """pg_locks, coord_locks and coord_stats, in the model's terms."""
        server, ours, stats = (
            rows or [] for rows in self.admin.row(VIEWS))
        return (Counter((self.number(pid), key, SERVER_MODES[mode], granted)
                        for pid, key, mode, granted in server),
                Counter((self.number(pid), *rest) for pid, *rest in ours),
                +Counter({(row["scope"], name): row[name] for row in stats for name in COUNTERS}))

    def settle(self):
        """Wait until the waiter has gone as far as it can."""
        call = self.model.waiter.calls[-1]
        if self.model.wake():
            assert call.permits or self.pending.result(PATIENCE) is True
            self.pending = None
        else:
            expected = self.model.pg_locks(), self.model.coord_locks()
            wait_until(lambda: self.pending.done() or self.views()[:2] == expected)
            assert not self.pending.done()

    @invariant()
    def agrees_with_model(self):
        if self.pending:
            self.settle()

        # The views come first: they must be true before their connections say another word.
        pg_locks, coord_locks, coord_stats = self.views()
        assert pg_locks == self.model.pg_locks()
        assert coord_locks == self.model.coord_locks()
        assert coord_stats == self.model.coord_stats()

        if self.last in self.candidates(usable):
            connection = self.model.connections[self.last]
            timeout, paced, held = self.sessions[self.last].row(OWN_STATE, NAMES, [X, S])
            assert timeout == connection.timeout.shown
            assert paced is (connection.guard is not None)
            assert held == [connection.holds(name, mode)
                            for name in sorted(NAMES) for mode in (X, S)]


@pytest.mark.timeout(0 if EXAMPLES else 600)
def test_connections_agree_with_the_model(db):
    run_state_machine_as_test(lambda: Machine(db), settings=settings(
        max_examples=EXAMPLES or 40, stateful_step_count=80, derandomize=not EXAMPLES,
        database=None, deadline=None, suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False))
