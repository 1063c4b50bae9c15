import asyncio
import copy
import pickle
import subprocess
import sys
import threading
import time

import pytest

from llama_index_crag.errors import SearchError
from llama_index_crag.sources import TavilySource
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
        "include_domains": ["example.org"],
        "exclude_domains": ["example.com"],
    }


@pytest.mark.parametrize(
    ("fault", "cause", "transient"),
    [
        (tavily_error(400, f"bad {KEY}"), "rejected the request", False),
        (tavily_error(401, f"bad {KEY}"), "API key", False),
        (tavily_error(403), "forbade", False),
        (tavily_error(422), "HTTP 422", False),
        (tavily_error(429), "throttling", True),
        (tavily_error(432), "quota", False),
        (tavily_error(433), "pay-as-you-go", False),
        (tavily_error(500), "HTTP 500", True),
        (Raw(503, b"<html>"), "HTTP 503", True),
        (Raw(202), "HTTP 202", False),
        (Raw(body=b"<html>"), "not the JSON object", True),
        (Raw(body=[]), "not the JSON object", True),
        (Raw(body={"results": "none"}), "no list", True),
        (Raw(drop=True), "connection", True),
    ],
)
def test_each_failure_names_its_cause_and_no_key(server, call, fault, cause, transient):
    server.faults = [fault]
    with pytest.raises(SearchError, match=cause) as raised:
        call(server.source(KEY), "search", "tahini")
    assert raised.value.transient is transient
    assert KEY not in str(raised.value) and raised.value.__context__ is None
    assert len(server.requests) == 1


@pytest.mark.parametrize(("header", "seconds"), [("7", 7), ("Wed, 21 Oct 2015 07:28:00 GMT", 0), ("soon", None)])
def test_retry_after_is_recovered(server, call, header, seconds):
    server.faults = [tavily_error(429, Retry_After=header)]
    with pytest.raises(SearchError) as raised:
        call(server.source(), "search", "tahini")
    assert pickle.loads(pickle.dumps(raised.value)).retry_after == seconds


@pytest.mark.parametrize("body", [{}, {"results": None}, {"results": [None, {}, {"content": " "}, {"content": 3}]}])
def test_nothing_found_is_no_failure(server, call, body):
    server.results = Raw(body=body)
    assert call(server.source(), "search", "tahini") == []


def test_bare_and_repeated_results(server, call):
    server.results = [{"content": f"echo {KEY}", "title": None, "score": "high"}] * 2
    [found] = call(server.source(KEY), "search", "tahini")
    assert (found.text, found.score, found.metadata) == ("echo [key]", None, {"title": "", "url": ""})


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
    source = server.source(KEY)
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
        ({"base_url": "example.org"}, "base_url"),
        ({"exclude_domains": ["example.org"] * 151}, "150"),
    ],
)
def test_bad_options_fail_at_construction(options, named):
    with pytest.raises(ValueError, match=named):
        TavilySource(**{"api_key": KEY, **options})


def test_importing_sources_does_not_import_tavily():
    code = "import sys, llama_index_crag.sources; print('tavily' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
