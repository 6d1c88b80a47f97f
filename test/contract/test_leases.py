"""Leases, one call at a time: results, arguments, privileges, upkeep and metrics."""

import hashlib
import re
from datetime import timedelta

import pytest

from harness import raises
from leasing import (HOUR, LEVELS, TOKEN_CALLS, acquire, add_expired, check, expire, live, release,
                     renew, stored, wait_expired)


def assert_lost(session, token):
    assert renew(session, token) is False
    assert release(session, token) is False
    with raises("55000", "coord_lease_lost") as error:
        check(session, token)
    assert re.match(rf"lease {token} is lost\b", error.value.diag.message_primary)


def expiry(session):
    return session.one("SELECT expires_at FROM coord_leases")


def test_a_lease_outlives_its_connection(db):
    first, second = db.connect(), db.connect()
    before = first.one("SELECT clock_timestamp()")
    token = acquire(first, "a")
    first.close()
    db.wait_gone(first)

    row = second.row("SELECT *, clock_timestamp() AS now FROM coord_leases")
    assert (row.scope, row.id, row.owner, row.token) == ("job", "1", "a", token)
    assert before <= row.acquired_at <= row.now
    assert row.expires_at - row.acquired_at == timedelta(hours=1)
    assert acquire(second, "b") is None
    assert acquire(second, "b", id=2) > token
    assert (check(second, token), renew(second, token), release(second, token)) == (True,) * 3
    assert second.notices == []


@pytest.mark.parametrize("end", [release, expire])
def test_a_lease_that_has_ended_stays_lost(db, end):
    old = acquire(db.admin, "a")
    end(db.admin, old)
    assert live(db.admin) == []
    assert_lost(db.admin, old)

    new = acquire(db.admin, "a")
    assert new > old
    assert_lost(db.admin, old)
    assert_lost(db.admin, new + 1)
    assert live(db.admin) == [("a", new)]


def loss(session, token):
    """What the error of a lost lease says beyond that it is lost."""
    with raises("55000", "coord_lease_lost") as error:
        check(session, token)
    diag = error.value.diag
    assert diag.message_primary.startswith(f"lease {token} is lost")
    return diag.message_primary.removeprefix(f"lease {token} is lost")


def test_anyone_is_told_the_name_of_a_lease_that_has_just_expired(db):
    token = acquire(db.admin, "a")
    expire(db.admin, token)
    for session in (db.admin, db.connect()):
        assert re.search('"job:1".* expired', loss(session, token))


@pytest.mark.native("Messages")
@pytest.mark.parametrize("use", [None, check, renew], ids=["acquired", "checked", "renewed"])
def test_a_connection_that_knew_the_lease_is_told_what_became_of_it(db, use):
    session = db.connect()
    taken, released = (acquire(db.admin if use else session, "a", id=id) for id in (1, 2))
    if use:
        assert use(session, taken) and use(session, released)
    release(db.admin, released)
    expire(db.admin, taken)
    assert acquire(db.admin, "the next")

    assert re.search('"job:1".* taken over by .*"the next"', loss(session, taken))
    assert re.search('"job:2".* released', loss(session, released))
    assert "job" not in loss(db.connect(), taken) + loss(session, 999)


def test_the_live_owner_gets_its_token_again_extended(db):
    token = acquire(db.admin, "a")
    first = db.admin.row("SELECT * FROM coord_leases")
    assert acquire(db.connect(), "a", 2 * HOUR) == token
    second = db.admin.row("SELECT * FROM coord_leases")
    assert second.expires_at >= first.expires_at + timedelta(hours=1)
    assert second.acquired_at == first.acquired_at

    assert acquire(db.admin, "a", 1) == token
    assert expiry(db.admin) == second.expires_at
    assert acquire(db.admin, "A") is None
    assert acquire(db.connect(db.role()), "a") is None


def test_a_renewal_counts_from_the_clock(db):
    token = acquire(db.admin, "a")
    db.admin.run("BEGIN")
    for hours in (3, 2):
        before = db.admin.one("SELECT clock_timestamp()")
        assert renew(db.admin, token, hours * HOUR)
        after = db.admin.one("SELECT clock_timestamp()")
        assert before <= expiry(db.admin) - timedelta(hours=hours) <= after


def test_a_lease_expires_within_a_transaction(db):
    db.admin.run("BEGIN")
    token = acquire(db.admin, "a", 20)
    wait_expired(db.admin, token)
    assert_lost(db.admin, token)


def test_leases_and_locks_of_one_name_are_separate(db):
    locker, leaser = db.connect(), db.connect()
    locker.run("SELECT coord_lock('job', 1, session => true)")
    leaser.run("BEGIN")
    assert check(leaser, acquire(leaser, "a"))
    assert not leaser.one("SELECT coord_held('job', 1, 'shared')")
    locker.run("SELECT coord_unlock('job', 1)")
    assert locker.one("SELECT coord_try_lock('job', 1, session => true)")


def test_a_rolled_back_acquire_leaves_nothing(db):
    session = db.connect()
    for begin, undo in [("BEGIN", "ROLLBACK"), ("BEGIN; SAVEPOINT s", "ROLLBACK TO s")]:
        session.run(begin)
        token = acquire(session, "a")
        session.run(undo)
        assert stored(session) == 0
        assert db.admin.all("SELECT FROM coord_locks") == []
        assert_lost(db.admin, token)
        assert release(db.admin, acquire(db.admin, "b"))


@pytest.mark.native("Old snapshots")
@pytest.mark.parametrize("level", LEVELS)
def test_no_answer_comes_from_an_old_snapshot(db, level):
    released, renewed = acquire(db.admin, "a", id=1), acquire(db.admin, "a", id=2)
    old = db.connect()
    old.run(f"BEGIN ISOLATION LEVEL {level}")
    assert len(live(old)) == 2

    release(db.admin, released)
    renew(db.admin, renewed)
    unseen = acquire(db.admin, "a", id=3)

    assert check(old, renewed) and renew(old, renewed)
    assert acquire(old, "b", id=3) is None
    assert acquire(old, "a", id=3) == unseen
    assert check(old, unseen) and release(old, unseen)
    old.run("SAVEPOINT s")
    assert_lost(old, released)
    old.run("ROLLBACK TO s")
    taken = acquire(old, "b", id=1)
    old.run("COMMIT")
    assert live(db.admin) == [("a", renewed), ("b", taken)]


@pytest.mark.native("Old snapshots")
def test_serializable_transactions_do_not_fail_over_leases(db):
    sessions = [db.connect(), db.connect()]
    tokens = []
    for n, session in enumerate(sessions):
        session.run("BEGIN ISOLATION LEVEL SERIALIZABLE")
        tokens.append(acquire(session, "a", id=n))
    for session, token in zip(sessions, tokens):
        assert check(session, token) and renew(session, token)
    for session in sessions:
        session.run("COMMIT")
    assert live(db.admin) == [("a", token) for token in tokens]


def test_calls_see_what_their_own_statement_did(db):
    db.admin.run(f"SELECT coord_lease_acquire('job', n, 'a', {HOUR}) FROM generate_series(1, 3) n")
    assert db.admin.all(f"SELECT coord_lease_renew(token, {HOUR}), coord_lease_release(token),"
                        " coord_lease_release(token) AS again FROM coord_leases WHERE id > '1'") \
        == [(True, True, False)] * 2
    assert db.admin.one(
        f"UPDATE coord_lease_store SET owner = 'b' RETURNING coord_lease_renew(token, {HOUR})")
    assert not db.admin.one("DELETE FROM coord_lease_store RETURNING coord_lease_release(token)")


def test_ids_are_typed_as_for_locks(db):
    db.admin.run("CREATE DOMAIN job_id AS bigint")
    uuid = "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"
    names = [["42", "'42'", "42::int2", "42.0", "42::job_id", "'42'::char(5)"],
             [f"'{uuid}'::uuid", f"'{uuid.lower()}'"], [f"'{uuid}'"], ["''"], ["' 42'"], ["'a:b'"]]
    tokens = [{db.admin.one(f"SELECT coord_lease_acquire('job', {id}, 'a', {HOUR})") for id in ids}
              for ids in names]
    assert tokens == [{n + 1} for n in range(len(names))]


def test_the_longest_names_fit(db):
    def noise(seed):
        return hashlib.shake_128(seed).hexdigest(512)

    name = ("s" * 63, noise(b"id"), noise(b"owner"))
    query = f"SELECT coord_lease_acquire(%s, %s, %s, {HOUR})"
    token = db.admin.one(query, *name)
    assert renew(db.admin, token) and db.admin.one(query, *name) == token
    assert db.admin.row("SELECT scope, id, owner FROM coord_leases") == name
    assert release(db.admin, token)


def test_bad_arguments(db):
    for call, sqlstate in {
        "acquire(NULL, 1, 'a', 1)": "22004",
        "acquire('job', NULL::int, 'a', 1)": "22004",
        "acquire('job', 1, NULL, 1)": "22004",
        "acquire('job', 1, 'a', NULL)": "22004",
        "acquire('', 1, 'a', 1)": "22023",
        "acquire('a:b', 1, 'a', 1)": "22023",
        "acquire('dbcoord.migrate', 1, 'a', 1)": "22023",
        "acquire('job', 1.5, 'a', 1)": "22023",
        "acquire('job', 1, '', 1)": "22023",
        "acquire('job', 1, 'a', 1, -2)": "22023",
        "acquire('job', 1, 'a', 1, 'NaN')": "22023",
        "acquire('job', now(), 'a', 1)": "42804",
        "acquire(repeat('s', 64), 1, 'a', 1)": "54000",
        "acquire('job', repeat('i', 1025), 'a', 1)": "54000",
        "acquire('job', 1, repeat('o', 1025), 1)": "54000",
        "renew(NULL, 1)": "22004",
        "renew(1, NULL)": "22004",
        "release(NULL)": "22004",
        "check(NULL)": "22004",
    }.items():
        with raises(sqlstate):
            db.admin.run(f"SELECT coord_lease_{call}")
    for ttl in (0, -1, float("nan"), float("inf"), 1e13):
        with raises("22023"):
            acquire(db.admin, "a", ttl)
        with raises("22023"):
            renew(db.admin, 1, ttl)
    assert stored(db.admin) == 0


def test_a_read_only_transaction_can_only_check(db):
    token = acquire(db.admin, "a")
    db.admin.run("SET default_transaction_read_only = on")
    assert check(db.admin, token)
    for call, argument in [(acquire, "a"), (renew, token), (release, token)]:
        with raises("25006"):
            call(db.admin, argument)


@pytest.mark.parametrize("encoding, word", [("LATIN1", "tâche"), ("EUC_JP", "仕事"),
                                            ("SQL_ASCII", "tâche")])
def test_other_encodings(make_db, encoding, word):
    session = make_db(f"ENCODING '{encoding}'").connect(client_encoding="UTF8")
    query = f"SELECT coord_lease_acquire(%s, %s, %s, {HOUR})"
    token = session.one(query, word, word, word)
    assert session.one(query, word, word, word) == token
    assert session.one(query, word, word, "other") is None
    assert session.row("SELECT scope, id, owner FROM coord_leases") == (word,) * 3
    assert check(session, token) and release(session, token)


def test_two_spellings_of_a_character_are_one_lease(make_db):
    session = make_db("ENCODING 'EUC_JP'").connect(client_encoding="UTF8")
    spellings = [rf"convert_from('\x{code}', 'EUC_JP')" for code in ("a2e2", "adf0")]
    assert session.one("SELECT {0} <> {1} AND coord_key('job', {0}) = coord_key('job', {1})"
                       .format(*spellings))
    assert [session.one(f"SELECT coord_lease_acquire('job', {id}, '{n}', {HOUR})")
            for n, id in enumerate(spellings)] == [1, None]


def test_who_may_use_a_token(db):
    role, owner = db.role(), db.owner()
    holder, stranger = db.connect(role), db.connect(db.role())

    for user in (role, db.role(f"IN ROLE {role}"), owner, "postgres"):
        token, session = acquire(holder, "a"), db.connect(user)
        assert live(stranger) == [("a", token)]
        for query in TOKEN_CALLS.values():
            with raises("42501"):
                stranger.run(query, token)
        assert check(session, token) and renew(session, token) and release(session, token)

    for query in ["DELETE FROM coord_lease_store", "DELETE FROM coord_leases",
                  "UPDATE coord_lease_store SET expires_at = 'infinity'",
                  "SELECT setval('coord_lease_tokens', 1)"]:
        with raises("42501"):
            holder.run(query)


def test_a_lease_belongs_to_the_name_of_the_current_role(db):
    role, session = db.role(), db.connect()
    session.run(f"SET ROLE {role}")
    token = acquire(session, "a")
    assert session.one("SELECT rolname FROM coord_leases") == role

    db.admin.run(f"DROP ROLE {role}")
    with raises("42501"):
        check(db.connect(db.role()), token)
    db.admin.run(f"CREATE ROLE {role} LOGIN")
    assert check(db.connect(role), token)


def test_an_index_of_another_table_is_not_taken_for_ours(db):
    """The schema's owner may drop the extension's indexes."""
    owner = db.role()
    db.admin.run(f"ALTER SCHEMA public OWNER TO {owner}")
    db.connect(owner).run("""
        DROP INDEX coord_lease_store_name;
        CREATE TABLE other AS SELECT 1 AS a, 2 AS b, 3 AS c;
        CREATE INDEX coord_lease_store_name ON other (b, c)""")
    add_expired(db.admin, 3)
    token = acquire(db.admin, "a")
    assert acquire(db.admin, "b") is None
    assert stored(db.admin) == 1 and release(db.admin, token)


@pytest.mark.parametrize("change", [
    "ALTER TABLE coord_lease_store ADD COLUMN note text",
    "DROP INDEX coord_lease_store_name; CREATE INDEX ON coord_lease_store (lower(id))",
])
def test_a_table_with_more_columns_or_other_indexes_works(db, change):
    db.admin.run(change)
    token = acquire(db.admin, "a")
    assert acquire(db.admin, "b") is None
    assert renew(db.admin, token) and release(db.admin, token)


def test_expired_rows_do_not_pile_up(db):
    kept = acquire(db.admin, "a", id="kept")
    for n in range(200):
        acquire(db.admin, "a", 0.001, id=n)
        if db.differs("Our tables"):
            db.admin.run("UPDATE coord_lease_store SET expires_at = expires_at - interval '61 s'"
                         " WHERE id <> 'kept'")
    pages = db.admin.one("SELECT pg_relation_size('coord_lease_store') / 8192")
    assert 2 <= stored(db.admin) <= 1 + pages <= 5

    add_expired(db.admin, 400)
    for n in range(51):
        release(db.admin, acquire(db.admin, "a"))
    assert db.admin.all("SELECT token FROM coord_lease_store") == [(kept,)]


def test_no_call_changes_lastval(session):
    token = acquire(session, "a")
    with raises("55000"):
        session.run("SELECT lastval()")
    session.run("CREATE SEQUENCE ids START 500; SELECT nextval('ids')")
    assert renew(session, token) and release(session, token)
    assert acquire(session, "b") == token + 1
    assert session.one("SELECT coord_semaphore_lease('job', 2, 1, 'a', 1000)") == token + 2
    assert session.one("SELECT lastval()") == 500
