"""A lock, permit, guard or step in a transaction that does nothing else is refused."""

import pytest

from harness import raises
from locking import held

LOCK = "coord_lock('s', 1)"
TAKERS = [LOCK, "coord_try_lock('s', 1)", "coord_lock('s', 1, mode => 'shared')",
          "coord_lock_many('s', ARRAY[1, 2])", "coord_try_lock_many('s', ARRAY[1])",
          "coord_lock('s', 1, within => '{p:1}')", "coord_semaphore_acquire('s', 1, 2)",
          "coord_try_semaphore_acquire('s', 1, 2)", "coord_migrate_guard(session => false)",
          "coord_try_migrate_guard(session => false)", "coord_once('seed')"]
SHAPES = ["SELECT {}", "select 1, {}::text AS t, now(); -- UPDATE work; pg_sleep(1)",
          "/* app='x;y' */ SELECT CASE WHEN {} IS NULL THEN 'work' ELSE upper('b') END",
          "SELECT * FROM {}", "VALUES (true), ({} IS NULL)", "SELECT WHERE {} IS NOT NULL",
          "WITH w AS (SELECT {}) SELECT (SELECT count(*) FROM w)", "(SELECT {}) UNION SELECT NULL",
          "SELECT count({}) FROM generate_series(1, 2)", "EXPLAIN ANALYZE SELECT {}",
          "SELECT {}, $$; pg_sleep($1)$$",
          "SELECT {}, coord_lock('t', coord_key('a', 1)), coord_once('other')"]
WORKING = ["SELECT {} FROM work", "INSERT INTO work SELECT 2 WHERE {} IS NOT NULL",
           "SELECT {}, pg_sleep(0)", "SELECT {}, total()", "SELECT total(), {}",
           "SELECT {}, ARRAY[total()]", "SELECT {}, 7#total()",
           "SELECT {}, (SELECT count(*) FROM pg_am)", "CREATE TEMP TABLE copy AS SELECT {} AS c",
           "SELECT {}; SELECT 1", "SELECT 1; SELECT {}", "DO $$ BEGIN PERFORM {}; END $$",
           "DO $$ DECLARE r record; BEGIN FOR r IN SELECT {} LOOP END LOOP; END $$"]


@pytest.fixture
def worker(db):
    db.admin.run("""CREATE TABLE work AS SELECT 1 AS n;
                    CREATE FUNCTION total() RETURNS bigint STABLE LANGUAGE plpgsql
                    AS $$ BEGIN RETURN (SELECT sum(n) FROM work); END $$""")
    return db.connect()


def assert_nothing_is_left(db, session):
    assert held(db, session) == set()
    assert db.admin.all("TABLE coord_steps") == []


def test_every_call_is_refused_in_every_shape(db, worker):
    for query in ([f"SELECT {call}" for call in TAKERS]
                  + [shape.format(call) for shape in SHAPES for call in (LOCK, TAKERS[-1])]):
        with raises("25P01") as error:
            worker.run(query)
        assert "BEGIN" in error.value.diag.message_hint
    assert_nothing_is_left(db, worker)
    assert worker.notices == []


@pytest.mark.parametrize("shape", ["SELECT {}", "VALUES (true), ({})"])
def test_as_a_connections_first_statement(db, shape):
    with raises("25P01"):
        db.connect().run(shape.format(LOCK))


def test_prepared_statements(db, worker):
    for number, call in enumerate(TAKERS):
        worker.run(f"PREPARE p{number} (int) AS SELECT {call}, $1")
        with raises("25P01"):
            worker.run(f"EXECUTE p{number} (1)")
        worker.conn.pgconn.prepare(b"q%d" % number, f"SELECT {call}".encode())
        result = worker.conn.pgconn.exec_prepared(b"q%d" % number, [])
        assert result.error_field(ord("C")) == b"25P01", call
    assert_nothing_is_left(db, worker)


def test_a_step_with_parameters(db, worker):
    with raises("25P01"):
        worker.run("SELECT coord_once(%s)", "seed")
    assert_nothing_is_left(db, worker)

    worker.run("BEGIN; SET CONSTRAINTS ALL IMMEDIATE")
    assert worker.one("SELECT coord_once(%s)", "seed")
    worker.run("PREPARE TRANSACTION 'seed'")
    worker.run("COMMIT PREPARED 'seed'")
    assert worker.one("SELECT coord_step_done('seed')")


@pytest.mark.native("Mistakes")
def test_a_lock_with_parameters(worker):
    with raises("25P01"):
        worker.run("SELECT coord_lock(%s, %s)", "s", 1)


@pytest.mark.native("Our tables")
def test_a_trigger_on_our_table_is_not_the_steps_work(db, worker):
    worker.run("""CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
                  AS $$ BEGIN INSERT INTO public.work VALUES (2); RETURN NULL; END $$;
                  CREATE TRIGGER audit AFTER INSERT ON coord_steps
                  FOR EACH ROW EXECUTE FUNCTION audit()""")
    with raises("25P01"):
        worker.run("SELECT coord_once('a'), coord_once('b')")
    assert_nothing_is_left(db, worker)


@pytest.mark.parametrize("call", [LOCK, TAKERS[6], TAKERS[8], TAKERS[-1]])
def test_a_transaction_that_may_work_is_left_alone(worker, call):
    for shape in WORKING:
        worker.run(shape.format(call))
        worker.run("DELETE FROM coord_steps")
    for isolation in ("READ COMMITTED", "REPEATABLE READ READ WRITE"):
        worker.run(f"BEGIN ISOLATION LEVEL {isolation}")
        assert worker.one(f"SELECT {call} WHERE %s", True)
        worker.run("ROLLBACK")
    assert worker.notices == []


def test_a_trigger_may_lock(worker):
    worker.run(f"""CREATE FUNCTION locks() RETURNS trigger LANGUAGE plpgsql
                   AS $$ BEGIN PERFORM {LOCK}; RETURN NULL; END $$;
                   CREATE CONSTRAINT TRIGGER locks AFTER INSERT ON work INITIALLY DEFERRED
                   FOR EACH ROW EXECUTE FUNCTION locks()""")
    assert worker.one("INSERT INTO work VALUES (2) RETURNING n") == 2


@pytest.mark.parametrize("prepare", [False, True])
@pytest.mark.parametrize("call", [LOCK, TAKERS[-1]])
def test_a_pipeline_is_one_transaction(db, worker, call, prepare):
    worker.conn.prepare_threshold = 0 if prepare else None
    statements = [f"SELECT {call}", "DELETE FROM work"]
    for order in (statements, statements, statements[::-1], statements):
        db.admin.run("DELETE FROM coord_steps")
        with worker.conn.pipeline():
            cursors = [worker.run(statement) for statement in order]
        assert cursors[order.index(statements[0])].fetchall() == [(True,)]


def test_a_call_that_takes_nothing_is_not_refused(holder, worker):
    assert worker.one("SELECT coord_lock_many('s', '{}'::int[])")
    assert not worker.one("SELECT coord_try_lock('account', 42)")


@pytest.mark.parametrize("call", ["coord_lock_acquire('s', 1)", "coord_permit_acquire('s', 1, 1)",
                                  "coord_migrate_acquire()"])
def test_a_procedure_does_not_commit_a_step_before_its_work(db, worker, call):
    step = "IF coord_once('seed') THEN {} INSERT INTO work VALUES (2); END IF;"
    with raises("2D000") as error:
        worker.run(f"DO $$ BEGIN {step.format(f'CALL {call};')} END $$")
    assert '"seed"' in error.value.diag.message_primary
    assert_nothing_is_left(db, worker)

    undone = "BEGIN PERFORM coord_once('undone'); RAISE 'no'; EXCEPTION WHEN others THEN END;"
    step = step.format("")
    worker.run(f"DO $$ BEGIN {step} COMMIT; {step} {undone} CALL {call}; END $$")
    assert worker.one("SELECT total()") == 3 and held(db, worker)
