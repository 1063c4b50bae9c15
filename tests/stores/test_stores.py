import asyncio
import multiprocessing
import pickle
import signal
import sqlite3
import time
from contextlib import closing, suppress
from copy import deepcopy

import pytest
from redis import Redis

from llama_index_crag.errors import SearchError
from llama_index_crag.sources import Budget, Guard, GuardedSource
from llama_index_crag.stores import MemoryStore, RedisStore, SQLiteStore, StoreError
from tests.support.clocks import Clock
from tests.support.parts import FixedSource
from tests.support.redis import PASSWORD, redis_cluster, redis_server

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def server(tmp_path):
    with redis_server(tmp_path) as running:
        yield running


@pytest.fixture(params=["memory", "sqlite", "redis"])
def store(request, tmp_path):
    if request.param == "redis":
        return RedisStore(request.getfixturevalue("server").url, 3, timeout=5)
    return MemoryStore(3) if request.param == "memory" else SQLiteStore(tmp_path / "new" / "s.db", 3, timeout=10)


@pytest.mark.slow
def test_operations(store):
    assert store.get("a") is None
    assert store.add("a", "é\0\ud800", 60)
    assert not store.add("a", "other", 60)
    assert store.get("a") == "é\0\ud800"
    with pytest.raises(StoreError):
        store.increment("a", 1, 60)
    store.delete("a")
    assert [store.increment("a", n, 60, 5) for n in (6, 2, 2, 2, 1, -5)] == [None, 2, 4, None, 5, 0]
    assert deepcopy(store) is store


@pytest.mark.slow
def test_entries_expire(store):
    store.set("a", "1", 0.01)
    store.add("b", "1", 0.01)
    store.increment("c", 7, 0.01)
    time.sleep(0.03)
    assert (store.get("a"), store.add("b", "2", 60), store.increment("c", 1, 60)) == (None, True, 1)


@pytest.mark.slow
def test_eviction_spares_budgets_and_breakers(store):
    store.increment("budget", 1, 60)
    store.set("open", "1", 60)
    for i in range(100):
        store.set(str(i), "x", 60, evictable=True)
    assert [i for i in range(100) if store.get(str(i))] == [97, 98, 99]
    assert store.get("budget") == store.get("open") == "1"


def test_a_count_expires_from_its_first_use_however_often_it_is_added_to():
    clock = Clock()
    store, counts = MemoryStore(1, clock=clock), []
    for _ in range(4):
        counts.append(store.increment("budget", 1, 60))
        clock.now += 20
    assert counts == [1, 2, 3, 1]


@pytest.mark.slow
def test_an_entry_is_evictable_as_it_was_last_set(store):
    store.set("a", "cached", 60, evictable=True)
    store.set("a", "lasting", 60)
    store.set("b", "lasting", 60)
    store.set("b", "cached", 60, evictable=True)
    for i in range(9):
        store.set(str(i), "x", 60, evictable=True)
    assert (store.get("a"), store.get("b")) == ("lasting", None)


@pytest.mark.slow
@pytest.mark.parametrize("store", ["sqlite", "redis"], indirect=True)
def test_four_processes_make_exactly_the_budget(store, mode):
    inner = FixedSource("text")
    source = GuardedSource(inner, 60, Guard(store=store, budget=Budget(searches=100), clock=Clock()))
    if mode == "sync":
        store.get("forked while connected")
    start, made = FORK.Barrier(4), FORK.Queue()

    def race():
        start.wait()
        for _ in range(60):
            with suppress(SearchError):
                source.search("q") if mode == "sync" else asyncio.run(source.asearch("q"))
        made.put(len(inner.queries))

    workers = [FORK.Process(target=race, daemon=True) for _ in range(4)]
    for worker in workers:
        worker.start()
    assert sum(made.get(timeout=60) for _ in workers) == 100


@pytest.mark.slow
def test_a_worker_killed_mid_write_loses_nothing(tmp_path, call):
    store, writing = SQLiteStore(tmp_path / "s.db"), FORK.Event()
    source = GuardedSource(FixedSource("text"), guard=Guard(store=store, budget=Budget(searches=2), clock=Clock()))
    call(source, "search", "q")

    def write():
        with store._transaction() as db:
            db.execute("DELETE FROM crag_v1")
            writing.set()
            time.sleep(60)

    worker = FORK.Process(target=write, daemon=True)
    worker.start()
    assert writing.wait(20)
    worker.kill()
    worker.join()
    assert call(source, "search", "q")
    with pytest.raises(SearchError, match="is spent"):
        call(source, "search", "q")


@pytest.mark.slow
def test_without_redis_caches_are_bypassed_and_budgets_deny(server, call, caplog):
    store, inner = RedisStore(server.url), FixedSource("text")
    cached = GuardedSource(inner, guard=Guard(store=store, cache_ttl=60))
    limited = GuardedSource(FixedSource("text"), guard=Guard(store=store, budget=Budget(searches=9)))
    assert call(cached, "search", "q") == call(cached, "search", "q")
    assert call(limited, "search", "q")
    server.process.kill()
    server.process.wait()
    assert call(cached, "search", "q")
    assert len(inner.queries) == 2
    with pytest.raises(SearchError, match=r"Budget\(searches=9\) cannot be checked") as caught:
        call(limited, "search", "q")
    assert PASSWORD not in str(caught.value) + caplog.text


@pytest.mark.slow
def test_a_hung_redis_is_left_alone_for_a_while(server):
    clock = Clock()
    store = RedisStore(server.url, timeout=0.3, clock=clock)
    store.set("a", "1", 60)
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(StoreError, match="Timeout"):
        store.get("a")
    server.process.send_signal(signal.SIGCONT)
    with pytest.raises(StoreError):
        store.get("a")
    clock.now += 5
    assert store.get("a") == store.get("a") == "1"


@pytest.mark.slow
def test_the_password_stays_out_of_reprs_and_pickles(server, monkeypatch):
    for url in (server.url, server.url.replace(f":{PASSWORD}@", "") + f"?password={PASSWORD}"):
        store = RedisStore(url)
        store.set("a", "1", 60)
        assert PASSWORD.encode() not in repr(store).encode() + pickle.dumps(store)
    monkeypatch.setenv("REDIS_PASSWORD", PASSWORD)
    assert pickle.loads(pickle.dumps(store)).get("a") == "1"
    with pytest.raises(ValueError, match="percent-encoded") as caught:
        RedisStore(server.url.replace(PASSWORD, f"{PASSWORD}/x"))
    assert PASSWORD not in str(caught.value)


def test_a_file_that_is_no_database_is_left_as_it_is(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("notes " * 100)
    with pytest.raises(StoreError, match=r"notes\.txt"):
        SQLiteStore(path).set("a", "1", 60)
    assert path.read_text() == "notes " * 100


def test_a_table_of_version_1_is_read(tmp_path):
    with closing(sqlite3.connect(tmp_path / "s.db")) as db:
        db.executescript(
            "CREATE TABLE crag_v1 (key TEXT PRIMARY KEY, expires REAL NOT NULL, turn INTEGER, value BLOB NOT NULL);"
            "INSERT INTO crag_v1 VALUES ('a', 1e12, NULL, x'3431');"
        )
    assert SQLiteStore(tmp_path / "s.db").increment("a", 1, 60) == 42


@pytest.mark.slow
def test_a_locked_store_leaves_time_for_the_search(tmp_path, call):
    store = SQLiteStore(tmp_path / "s.db", timeout=600)
    store.get("made")
    source = GuardedSource(FixedSource("text"), 1.5, Guard(store=store, cache_ttl=60))
    with closing(sqlite3.connect(store.path)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert call(source, "search", "q")[0].text == "text"


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_a_cluster_works_with_the_default_prefix(tmp_path, size):
    with redis_cluster(tmp_path, size) as url:
        store = RedisStore(url, 3, timeout=5, cluster=size > 1)
        test_operations(store)
        test_eviction_spares_budgets_and_breakers(store)
        store.close()
        assert store.get("open") == "1"
        if size > 1:
            with pytest.raises(StoreError, match="pass cluster=True"):
                test_eviction_spares_budgets_and_breakers(RedisStore(url, timeout=5))


@pytest.mark.slow
def test_keys_of_the_first_release_are_read_and_evicted(server):
    client, store = Redis.from_url(server.url), RedisStore(server.url, 1, timeout=5)
    client.set("crag:old", "text")
    client.zadd("crag:evictable:v1", {"crag:old": 1})
    assert store.get("old") == "text"
    store.set("new", "text", 60, evictable=True)
    assert sorted(client.keys()) == [b"crag:evictable:v1", b"crag:new"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("CONFIG SET maxmemory 1", "maxmemory"),
        ("ACL SETUSER default -set", "no permissions"),
        ("CONFIG SET min-replicas-to-write 1", "NOREPLICAS"),
    ],
)
def test_an_error_that_redis_answers_with_is_logged_once_a_minute(server, caplog, command, cause):
    clock = Clock()
    store = RedisStore(server.url, timeout=5, clock=clock)
    store.set("a", "1", 60)
    Redis.from_url(server.url).execute_command(*command.split())
    for _ in range(3):
        with pytest.raises(StoreError):
            store.set("b", "1", 60)
        assert store.get("a") == "1"
        clock.now += 40
    assert caplog.text.count(cause) == 2


def test_a_new_file_and_its_side_files_are_private(tmp_path):
    store = SQLiteStore(tmp_path / "facts.db")
    store.set("key", "value", 60)
    assert {path.stat().st_mode & 0o077 for path in tmp_path.iterdir()} == {0}
