import asyncio
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path

import pytest
from pydantic import SecretStr

from llama_index_crag import CorrectivePostprocessor, Limits
from llama_index_crag.errors import SearchError
from llama_index_crag.runtime.scope import Spending, counting, deadline, spend, tenant
from llama_index_crag.sources import Budget, FunctionSource, Guard, GuardedSource, RetrieverSource
from llama_index_crag.sources import guard as entries
from llama_index_crag.sources.guard import Guarded
from llama_index_crag.stores import MemoryStore, SQLiteStore
from tests.support.clocks import Clock
from tests.support.nodes import node
from tests.support.parts import GOOD, QUESTION, FixedRetriever, FixedSource, WordGrader, texts
from tests.support.servers import FakeTavily, result, tavily_error

BUSY = SearchError("busy", transient=True)
REFUSED = SearchError("bad key")


class Scripted(Guarded):
    """Each step is an error to raise or seconds to wait. After the last it answers at once."""

    shared = False
    cost = 2

    def __init__(self, *steps, timeout=10, **options):
        super().__init__("web", timeout, Guard(backoff=0, **options))
        self.steps, self.queries, self.key = list(steps), [], SecretStr("a-secret-key")

    async def fetch(self, calls, query, timeout):
        self.queries.append(query)
        step = self.steps.pop(0) if self.steps else 0
        if isinstance(step, Exception):
            raise step
        await calls.sleep(step)
        return [node(query, "id", 0.5, tags=["a"])]


@pytest.fixture
def search(call):
    """The ledger of one search, with its `error` if it failed."""

    def run(source, query="q"):
        noted = {}
        with counting() as ledger:
            try:
                assert [n.text for n in call(source, "search", query)] == [query]
            except SearchError as error:
                noted["error"] = str(error)
        return noted | {name: value for name, value in vars(ledger.total).items() if value != getattr(Spending, name)}

    return run


@pytest.mark.parametrize(
    ("steps", "attempts", "fails"),
    [
        ([BUSY] * 2, 3, False),
        ([BUSY] * 3, 3, True),
        ([ConnectionResetError(), TimeoutError()], 3, False),
        ([REFUSED], 1, True),
        ([KeyError("x")], 1, True),
        ([SearchError("slow down", transient=True, retry_after=0.01)], 2, False),
        ([SearchError("slow down", transient=True, retry_after=3600)], 1, True),
    ],
)
def test_only_what_can_pass_is_retried_and_no_failure_is_kept(search, steps, attempts, fails):
    source = Scripted(*steps)
    noted = search(source)
    assert (noted["attempts"], len(source.queries), "error" in noted) == (attempts, attempts, fails)
    assert ("cached" in search(source)) is not fails


@pytest.mark.slow
def test_a_deadline_too_near_for_a_healthy_source_does_not_count_against_it(search):
    source = Scripted(0.2, 2, 2, timeout=0.5, breaker_threshold=1)
    assert "error" not in search(source, "healthy")
    with deadline(0.05):
        assert "deadline" in search(source)["error"]
    assert "timeout=0.5" in search(source)["error"]
    assert search(source)["blocked"] == "breaker"


@pytest.mark.parametrize("overload", [Spending(waited=5), Spending(out_of_time=1)])
def test_time_lost_to_overloaded_models_does_not_count_against_a_source(search, overload):
    source = Scripted(2, 0, breaker_threshold=1)
    with counting(), deadline(0.05):
        spend(overload)
        assert "deadline" in search(source)["error"]
    assert "error" not in search(source, "healthy")


@pytest.mark.slow
@pytest.mark.parametrize("answered_before", [False, True])
def test_a_source_that_always_outlasts_the_deadline_opens_the_breaker(call, answered_before):
    source = Scripted(*[0] * answered_before, *[3] * 3, breaker_threshold=2, cache_ttl=0)
    corrector = CorrectivePostprocessor(WordGrader(), source, limits=Limits(deadline=0.4))
    hops = [call(corrector, "correct", QUESTION, []).hops[0] for _ in range(3 + answered_before)]
    assert [hop.blocked for hop in hops[-3:]] == ["", "", "breaker"]


@pytest.mark.slow
@pytest.mark.parametrize(("status", "opens"), [(400, False), (413, False), (422, False), (401, True), (432, True)])
def test_a_bad_request_does_not_open_the_breaker_for_others(search, status, opens):
    with FakeTavily(faults=[tavily_error(status)] * 5) as server:
        source = server.source()
        assert all(f"HTTP {status}" in search(source, query)["error"] for query in "abcde")
        server.results = [result("sesame")]
        assert ("blocked" in search(source, "sesame")) is opens


@pytest.mark.slow
@pytest.mark.parametrize("guarded", [False, True])
def test_a_hung_source_keeps_a_bounded_number_of_threads(call, monkeypatch, guarded):
    monkeypatch.setattr("llama_index_crag.sources.attempts.MAX_HUNG_THREADS", 2)
    released, threads = threading.Event(), []

    def hang(query):
        threads.append(threading.current_thread())
        released.wait()
        return GOOD

    source = GuardedSource(FunctionSource(hang), guard=Guard(breaker_threshold=None)) if guarded else hang
    corrector = CorrectivePostprocessor(WordGrader(), source, limits=Limits(deadline=0.4))
    errors = [call(corrector, "correct", QUESTION, []).hops[0].error for _ in range(5)]
    released.set()
    assert len(threads) == 2 and "Give its client a timeout" in errors[-1]
    for thread in threads:
        thread.join()
    assert texts(call(corrector, "correct", QUESTION, [])) == [GOOD]


def test_the_cache_expires_and_is_bounded(search):
    clock = Clock()
    source = Scripted(cache_ttl=60, cache_size=2, clock=clock)
    for query in "abacab":
        search(source, query)
    clock.now += 60
    search(source, "b")
    assert "".join(source.queries) == "abcbb"


@pytest.mark.parametrize("shared", [True, False])
def test_tenants_share_only_shared_sources(search, shared):
    source = Scripted()
    source.shared = shared
    for name in "aba":
        with tenant(name):
            search(source)
    assert len(source.queries) == (1 if shared else 2)


def test_the_breaker_opens_probes_and_closes(search):
    clock = Clock()
    source = Scripted(0, *[REFUSED] * 6, clock=clock)
    search(source, "known")
    assert [search(source)["breaker"] for _ in range(5)] == ["closed"] * 4 + ["open"]
    assert "breaker_threshold=5" in search(source)["error"]
    assert search(source, "known") == {"cached": True}
    clock.now += 30
    assert search(source)["error"] == "bad key"
    assert search(source)["blocked"] == "breaker"
    clock.now += 30
    assert search(source) == {"breaker": "half-open", "attempts": 1}
    assert search(source, "next")["breaker"] == "closed"


def test_one_probe_at_a_time_and_a_cancelled_one_makes_way():
    clock = Clock()
    source = Scripted(REFUSED, 60, breaker_threshold=1, clock=clock)

    async def run():
        await asyncio.gather(source.asearch("a"), return_exceptions=True)
        clock.now += 30
        probe = asyncio.create_task(source.asearch("b"))
        await asyncio.sleep(0)
        with pytest.raises(SearchError, match="breaker"):
            await source.asearch("c")
        probe.cancel()
        await asyncio.wait([probe])
        return await source.asearch("d")

    assert asyncio.run(run())[0].text == "d"


def test_budgets(search):
    clock = Clock()
    source = Scripted(budget=Budget(tenant_searches=2, credits=7), clock=clock)
    with tenant("a"):
        assert [search(source, query).get("budget_left") for query in "112"] == [1, None, 0]
        assert "Budget(tenant_searches=2)" in search(source, "3")["error"]
    with tenant("b"):
        assert "error" not in search(source, "1")
        assert all("Budget(credits=7)" in search(source, "2")["error"] for _ in range(6))
        assert search(source, "2")["blocked"] == "budget"
        clock.now += 86_400
        assert "error" not in search(source, "2")


@pytest.mark.slow
def test_twenty_searches_make_one_request(call):
    source, start = Scripted(0.5), threading.Barrier(20)

    def search(_):
        start.wait()
        return call(source, "search", "q")[0]

    with ThreadPoolExecutor(20) as pool:
        found = list(pool.map(search, range(20)))
    assert source.queries == ["q"]
    assert len({id(n.metadata["tags"]) for n in found}) == 20


def test_cancelling_the_leader_or_a_waiter_spares_the_rest():
    source = Scripted(60, 0.01)

    async def run():
        tasks = [asyncio.create_task(source.asearch("q")) for _ in range(20)]
        await asyncio.sleep(0)
        tasks[1].cancel()
        tasks[0].cancel()
        return await asyncio.gather(*tasks[2:])

    assert [found[0].text for found in asyncio.run(run())] == ["q"] * 18
    assert len(source.queries) == 2


def test_each_caller_keeps_its_own_deadline():
    async def hurried(source):
        with deadline(0.05):
            return await source.asearch("q")

    async def run(*searches):
        return [type(result) is list for result in await asyncio.gather(*searches, return_exceptions=True)]

    one, two = Scripted(0.3), Scripted(0.3)
    assert asyncio.run(run(hurried(one), one.asearch("q"), two.asearch("q"), hurried(two))) == [0, 1, 1, 0]


@pytest.mark.parametrize(("guard", "made"), [(None, 2), (Guard(attempts=1), 2), (Guard(cache_ttl=60), 1)])
def test_a_users_source_is_cached_only_on_request(call, guard, made):
    inner = FixedSource("text", name="archive")
    inner.external = False
    source = GuardedSource(inner, guard=guard)
    assert call(source, "search", "q") == call(source, "search", "q")
    assert (source.name, source.external, len(inner.queries)) == ("archive", False, made)


def test_copies_share_the_budget_and_pickles_hold_no_key(search):
    source = Scripted(budget=Budget(searches=2), clock=Clock())
    search(source, "a")
    pickled = pickle.dumps(source)
    assert b"a-secret-key" not in pickled
    assert search(pickle.loads(pickled), "a")["attempts"] == 1
    assert search(deepcopy(source), "b")["budget_left"] == 0
    assert search(source, "a") == {"cached": True}


def test_entries():
    sample = (Path(__file__).parents[1] / "samples" / "search-entry-1.json").read_text()
    assert entries.read_cached_results(sample) == [node("Sesame.", "n0", 0.5, title="Dahl")]
    assert [
        entries.read_cached_results(t) for t in (sample[:50], "[]", sample.replace('"version": 1', '"version": 2'))
    ] == [None] * 3
    assert entries.write_cached_results([node("text", lock=threading.Lock())]) is None


@pytest.mark.parametrize("name", ["attempts", "backoff", "cache_ttl", "cache_size", "breaker_threshold", "store"])
def test_a_bad_option_is_named(name):
    with pytest.raises((ValueError, TypeError), match=name):
        Guard(**{name: -1})


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda text, name: RetrieverSource(FixedRetriever([node(text)]), name),
        lambda text, name: FunctionSource(lambda query: text, name),
    ],
)
def test_a_name_finds_the_entries_of_an_earlier_run(build):
    guard = Guard(store=MemoryStore(), cache_ttl=60)
    with pytest.raises(ValueError, match="Give it a name"):
        GuardedSource(build("text", None), guard=guard)
    GuardedSource(build("text", None), guard=Guard(cache_ttl=60))
    found = []
    for text, name in ("first", "menus"), ("second", "archive"), ("after a restart", "menus"):
        found += GuardedSource(build(text, name), guard=guard).search("q")
        gc.collect()
    assert [each.text for each in found] == ["first", "second", "first"]


def test_two_sources_given_one_name_share_a_budget_and_no_results(call, tmp_path, caplog):
    def build(text):
        guard = Guard(store=SQLiteStore(tmp_path / "s.db"), cache_ttl=60, budget=Budget(searches=3))
        return GuardedSource(FixedSource(text, name="docs"), guard=guard)

    public = build("public")
    call(public, "search", "q")
    secret = build("secret")
    assert [call(source, "search", "q")[0].text for source in (secret, public) * 2] == ["secret", "public"] * 2
    assert caplog.text.count("Two sources are named 'docs'") == 1
    with pytest.raises(SearchError, match="is spent"):
        call(secret, "search", "another")


def test_one_function_wrapped_twice_shares_its_cache():
    guard, inner = Guard(store=MemoryStore(), cache_ttl=60), FixedSource("text")
    function = inner.search
    sources = [GuardedSource(FunctionSource(function, "docs"), guard=guard) for _ in range(2)]
    assert sources[0].search("q") == sources[1].search("q")
    assert inner.queries == ["q"]
