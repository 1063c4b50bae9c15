import asyncio
import copy
import pickle
import subprocess
import sys
import threading
import time

import pytest

from llama_index_crag.errors import SearchError
from llama_index_crag.runtime.scope import counting
from llama_index_crag.sources import Guard, TavilySource
from llama_index_crag.stores import MemoryStore
from tests.support.servers import FakeTavily, Raw, result, tavily_error

KEY = "unusual-credential-0123"


@pytest.fixture
def server():
    with FakeTavily([result("Tahini is sesame.", "Tahini", "https://example.org/tahini")]) as fake:
        yield fake


def test_repeated_searches_give_the_same_nodes(server, call):
    source = server.source(f" {KEY}\n", include_domains="example.org", exclude_domains=["example.com"])
    found = [call(source, "search", "tahini " * 99) for _ in range(3)]
    assert len({nodes[0].node_id for nodes in found}) == 1
    assert (source.name, found[0][0].text) == ("tavily", "Tahini is sesame.")
    assert found[0][0].metadata == {"title": "Tahini", "url": "https://example.org/tahini"}
    assert server.requests[0].headers["authorization"] == f"Bearer {KEY}"
    assert server.requests[0].body == {
        "query": " ".join(["tahini"] * 57),
        "search_depth": "basic",
        "max_results": 5,
        "include_usage": True,
        "include_published_date": True,
        "include_domains": ["example.org"],
        "exclude_domains": ["example.com"],
    }


@pytest.mark.parametrize(("header", "seconds"), [("7", 7), ("Wed, 21 Oct 2015 07:28:00 GMT", 0), ("soon", None)])
def test_retry_after_is_recovered(server, call, header, seconds):
    server.faults = [tavily_error(429, Retry_After=header)]
    with pytest.raises(SearchError) as raised:
        call(server.source(guard=Guard(attempts=1)), "search", "tahini")
    assert pickle.loads(pickle.dumps(raised.value)).retry_after == seconds


@pytest.mark.parametrize("body", [{}, {"results": None}, {"results": [None, {}, {"content": " "}, {"content": 3}]}])
def test_nothing_found_is_no_failure(server, call, body):
    server.results = Raw(body=body)
    assert call(server.source(), "search", "tahini") == []


def test_bare_and_repeated_results(server, call):
    server.results = [{"content": f"echo {KEY}", "title": None, "score": "high"}] * 2
    [found] = call(server.source(KEY), "search", "tahini")
    assert (found.text, found.score, found.metadata) == ("echo [key]", None, {"title": "", "url": ""})


@pytest.mark.slow
def test_the_timeout_bounds_a_trickling_reply_and_closes_its_socket(server, call):
    server.faults = [Raw(body={"results": [], "padding": "x" * 500}, trickle=0.02)]
    with pytest.raises(SearchError, match=r"timeout=0\.3"):
        call(server.source(timeout=0.3), "search", "tahini")
    for _ in range(300):
        time.sleep(0.01 if server.connections else 0)
    assert not server.connections


def test_twenty_searches_overlap_and_sync_works_inside_a_loop(server):
    source = server.source()

    async def main():
        assert source.search("tahini")
        everyone = threading.Barrier(20, timeout=10)
        server.results = lambda query: [result(query, title=str(everyone.wait()))]
        return await asyncio.gather(*(source.asearch(str(n)) for n in range(20)))

    assert [nodes[0].text for nodes in asyncio.run(main())] == [str(n) for n in range(20)]


def test_no_key_in_a_repr_or_pickle(server, call, monkeypatch):
    source = server.source(KEY, guard=Guard(cache_ttl=0))
    stored = pickle.dumps(source)
    assert KEY.encode() not in stored and KEY not in f"{source!r}{vars(source)}"
    with pytest.raises(SearchError, match="TAVILY_API_KEY"):
        call(pickle.loads(stored), "search", "tahini")
    monkeypatch.setenv("TAVILY_API_KEY", "other")
    for each in (source, copy.deepcopy(source), pickle.loads(stored)):
        call(each, "search", "tahini")
    assert [request.headers["authorization"].split()[1] for request in server.requests] == [KEY, KEY, "other"]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"api_key": None}, "TAVILY_API_KEY"),
        ({"api_key": " \n"}, "TAVILY_API_KEY"),
        ({"api_key": "two\nlines"}, "copy it again"),
        ({"timeout": None}, "timeout"),
        ({"max_results": 21}, "max_results"),
        ({"search_depth": "deep"}, "search_depth"),
        ({"topic": "sport"}, "topic"),
        ({"time_range": "decade"}, "time_range"),
        ({"extract": 6}, "extract"),
        ({"include_domains": ["two words"]}, "domain names"),
        ({"base_url": "example.org"}, "base_url"),
        ({"exclude_domains": ["example.org"] * 151}, "150"),
    ],
)
def test_bad_options_fail_at_construction(options, named):
    with pytest.raises(ValueError, match=named):
        TavilySource(**{"api_key": KEY, **options})


def test_no_search_depth_leaves_the_choice_to_tavily(server):
    assert server.source(search_depth=None).search("tahini")
    assert "search_depth" not in server.requests[0].body


@pytest.mark.slow
def test_importing_sources_does_not_import_tavily():
    code = "import sys, llama_index_crag.sources; print('tavily' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_topic_time_range_date_and_reported_credits(server, call):
    dated = {**result("Prices rose."), "published_date": "Tue, 03 Mar 2026 10:00:00 GMT"}
    server.results = Raw(body={"results": [dated], "usage": {"credits": 7}})
    with counting() as ledger:
        [found] = call(server.source(topic="news", time_range="week"), "search", "prices")
    assert (server.requests[0].body["topic"], server.requests[0].body["time_range"]) == ("news", "week")
    assert (found.metadata["published_date"], ledger.total.credits) == (dated["published_date"], 7)


@pytest.mark.parametrize(
    ("url", "kept"),
    [
        ("https://example.org/a", True),
        ("https://user@Docs.EXAMPLE.org.:8443/a", True),
        ("https://notexample.org/a", False),
        ("https://example.org.other.test/a", False),
        ("https://example.org@other.test/a", False),
        ("https://other.test\\@example.org/a", False),
        ("https://other.test/example.org", False),
        ("https://other.test#.example.org", False),
        ("https://blog.example.org/a", False),
        ("javascript://example.org/a", False),
        ("https://[example.org", False),
        ("", False),
    ],
)
def test_domains_are_checked_again_by_host(server, call, url, kept):
    server.results = [result("Tahini is sesame.", url=url)]
    source = server.source(include_domains=["*.example.org"], exclude_domains=["https://blog.example.org/"])
    assert bool(call(source, "search", "tahini")) is kept


def test_the_best_pages_are_extracted_cleaned_and_bounded(server, call):
    server.results = [result("A snippet.", url=f"https://example.org/{n}") for n in range(3)]
    filler = "Nothing of note is said here.\n\n" * 5000
    page = f"[Home](/) | [Shop](/shop)\n\n![logo](a.png)\n\n{filler}Tahini is [sesame](https://example.org/S_(seed))."
    server.pages = {"https://example.org/0": page}
    source = server.source(extract=2, search_depth="advanced")
    with counting() as ledger:
        first, failed, unasked = call(source, "search", "tahini")
    assert server.requests[1].body["urls"] == ["https://example.org/0", "https://example.org/1"]
    assert first.text.startswith("Nothing") and first.text.endswith("Tahini is sesame.") and len(first.text) <= 6000
    assert failed.text == unasked.text == "A snippet."
    assert (ledger.total.credits, source.cost) == (2.4, 3)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [tavily_error(500), Raw(body={"results": 3}), Raw(delay=60), Raw(reset=True)])
def test_a_failed_extract_keeps_the_snippets(server, call, fault):
    server.pages = fault
    assert [n.text for n in call(server.source(extract=1, timeout=1.5), "search", "tahini")] == ["Tahini is sesame."]
    assert [request.path for request in server.requests] == ["/search", "/extract"]


def test_a_huge_result_is_cut(server, call):
    server.results = [result("word " * 20_000)]
    assert len(call(server.source(), "search", "tahini")[0].text) == 50_000


def test_sources_that_share_a_store_do_not_share_other_options_results(server, call):
    guard = Guard(store=MemoryStore())
    for options in ({}, {}, {"topic": "news"}, {"include_domains": ["example.org"]}):
        call(server.source(guard=guard, **options), "search", "tahini")
    assert len(server.requests) == 3
