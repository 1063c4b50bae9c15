import json
import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.servers import FakeOpenAI, FakeTavily, Raw, result
from tests.support.service import events, running

pytestmark = pytest.mark.slow

KEY = "sk-generator-secret"
CROWD = {"red": "£11", "green": "£22", "blue": "£33"}
SETTINGS = {
    "acme": 'name = "Ada"\nlanguage = "French"\ntone = "cheerful"',
    "empty": 'daily_searches = 0\nrefusal = "Aucune idée."',
    "frugal": "daily_searches = 1\ndaily_questions = 2",
    "editor": "",
    "curt": 'daily_searches = 0\nrefusal = "Aucune idée."',
    "chatty": "daily_searches = 0",
    **dict.fromkeys(CROWD, ""),
}
TOKENS = {owner: f"secret-token-of-{owner}" for owner in SETTINGS}
COST, CAPITAL = "How much does delivery cost?", "What is the capital of Australia?"
both = pytest.mark.parametrize("stream", [False, True])


def echo(request):
    return re.search(r"-{21}\n(.*)\n-{21}", request.prompt, re.S)[1].strip()


@pytest.fixture(scope="module")
def servers():
    with FakeOpenAI(echo) as openai, FakeTavily([result("Canberra is the capital of Australia.")]) as tavily:
        yield openai, tavily


@pytest.fixture(autouse=True)
def openai(servers):
    servers[0].reply = echo
    return servers[0]


@pytest.fixture(scope="module")
def service(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    (config := folder / "service.toml").write_text(
        f'log_text = true\nmax_request_bytes = 20000\n[tavily]\napi_key = "tvly-secret"\nurl = "{servers[1].url}"\n'
        f'[generator]\nmodel = "unlisted"\napi_key = "{KEY}"\nurl = "{servers[0].url}"\ntimeout = 2\n'
        + "".join(f'[tenants.{owner}]\ntoken = "{TOKENS[owner]}"\n{more}\n' for owner, more in SETTINGS.items()),
        encoding="utf-8",
    )
    with running(folder, "--config", str(config), tokens=TOKENS) as service:
        service.add("acme", "delivery.md", "Delivery costs £4.50.")
        yield service
    for path in [service.output, *folder.glob("service-data/decisions/*")]:
        assert not any(secret in path.read_text() for secret in (KEY, "tvly-secret", *TOKENS.values()))


@both
def test_an_answer_has_its_fields_and_the_tenants_voice(service, openai, stream):
    document = service.add("acme", "delivery.md", "Delivery costs £4.50.")["document_id"]
    answer = service.answer("acme", COST, stream, top_k=3)
    assert list(answer) == ["answer", "sources", "retrieval_evaluation"] and "£4.50" in answer["answer"]
    [source], evaluation = answer["sources"], answer["retrieval_evaluation"]
    score, reason = evaluation["confidence"], "The documents answer the question."
    assert source == {"file_name": "delivery.md", "document_id": document, "chunk_index": 0, "score": score}
    assert evaluation == {"has_answer": True, "confidence": score, "reason": reason} and 0.5 < score <= 1
    assert all(word in openai.prompts[-1] for word in ("Ada", "French", "cheerful"))


@both
def test_a_tenant_without_documents_gets_its_own_refusal_and_no_generator(service, openai, stream):
    before = len(openai.requests)
    answer = service.answer("empty", COST, stream)
    assert (answer["answer"], answer["sources"], len(openai.requests)) == ("Aucune idée.", [], before)
    assert not answer["retrieval_evaluation"]["has_answer"]


@both
@pytest.mark.parametrize(
    ("owner", "reply", "shown", "sources", "reason"),
    [
        ("curt", "[PARTIAL: express]\n£4.50. I found nothing on express.", None, 1, "only a part of the question"),
        ("chatty", "[NONE: express]\nI found nothing on express.", None, 0, "The generator found no answer"),
        ("curt", "[NONE: express]\nI found nothing on express.", "Aucune idée.", 0, "The generator found no answer"),
    ],
)
def test_an_answer_with_a_gap_says_so(service, openai, stream, owner, reply, shown, sources, reason):
    service.add(owner, "delivery.md", "Delivery costs £4.50.")
    openai.reply = reply
    answer = service.answer(owner, COST, stream)
    assert (answer["answer"], len(answer["sources"])) == (shown or reply.partition("\n")[2], sources)
    assert reason in answer["retrieval_evaluation"]["reason"] and not answer["retrieval_evaluation"]["has_answer"]


def test_what_the_generator_misses_is_sought_in_the_tenants_documents(service, openai):
    service.add("chatty", "delivery.md", "Delivery costs £4.50.")
    route = "documents/" + service.add("chatty", "hours.md", "The depot closes at six.")["document_id"]
    in_part = "[PARTIAL: When does the depot close?]\nIt costs £4.50."
    openai.reply = lambda request: "Yes." if "at six" in request.prompt else in_part
    answer = service.answer("chatty", COST, top_k=1)
    service.send("chatty", route, "DELETE")
    assert [source["file_name"] for source in answer["sources"]] == ["delivery.md", "hours.md"]
    assert "A second search of the documents" in answer["retrieval_evaluation"]["reason"]


def test_an_answer_from_documents_that_seemed_unrelated_is_given_but_not_vouched_for(service):
    service.add("curt", "delivery.md", "Delivery costs £4.50.")
    answer = service.answer("curt", CAPITAL)
    assert "£4.50" in answer["answer"] and not answer["retrieval_evaluation"]["has_answer"]
    assert answer["retrieval_evaluation"]["reason"].startswith("The retrieved documents seemed unrelated")


def test_a_document_replaces_its_namesake_and_top_k_is_obeyed(service):
    assert service.add("editor", "a.md", "Delivery costs £9 in the north.\n\n" * 90)["chunks"] > 2
    service.answer("editor", COST, top_k=2)
    service.add("editor", "a.md", "Delivery costs £7.")
    assert "£7" in service.answer("editor", COST)["answer"]
    assert [len(record["grades"]) for record in service.decisions("editor")] == [1, 2]
    assert len(service.decisions("editor", limit=1)) == 1


def test_spent_searches_stop_the_web_and_spent_questions_get_429(service):
    [source] = service.answer("frugal", CAPITAL)["sources"]
    assert (source["file_name"], source["document_id"]) == ("https://example.org/page", None)
    assert "budget is spent" in service.answer("frugal", "Who wrote Emma?")["retrieval_evaluation"]["reason"]
    reply = service.ask("frugal", CAPITAL, stream=True)
    assert reply.status_code == 429 and 0 < int(reply.headers["Retry-After"]) <= 86_400
    assert service.answer("acme", CAPITAL)["retrieval_evaluation"]["has_answer"]


@pytest.mark.parametrize("route", ["documents", "documents/ask", "documents/ask/stream", "decisions"])
def test_another_tenants_id_looks_like_an_unknown_one(service, route):
    def reply(owner, token):
        headers = {"Authorization": b"Bearer " + token.encode()} if token else {}
        method = "GET" if route == "decisions" else "POST"
        got = service.http.request(method, f"/agents/{owner}/{route}", headers=headers, json={"question": COST})
        return got.status_code, got.text

    for token, status in [(TOKENS["red"], 404), (TOKENS["acme"] + "x", 401), ("clé", 401), ("", 401)]:
        assert reply("acme", token) == reply("nobody", token) and reply("acme", token)[0] == status


def failure(status, code=None, **headers):
    return Raw(status, {"error": {"message": f"Bad key {KEY}", "code": code}}, headers)


@both
@pytest.mark.parametrize(
    ("fault", "wait"),
    [
        (failure(429, **{"Retry-After": "17"}), "17"),
        (failure(500, **{"Retry-After": "soon"}), "5"),
        (Raw(drop=True), "5"),
        (Raw(delay=30), "5"),
        (failure(429, "insufficient_quota"), None),
        (failure(401), None),
        (failure(400), None),
        (Raw(body=b"not JSON"), None),
        ("", None),
    ],
)
def test_a_generator_failure_says_whether_to_retry(service, openai, stream, fault, wait):
    openai.reply, before = fault, len(openai.requests)
    reply = service.ask("acme", COST, stream)
    assert (reply.status_code, reply.headers.get("Retry-After")) == (503 if wait else 502, wait)
    assert reply.json()["error"]["retryable"] is bool(wait)
    assert KEY not in reply.text and len(openai.requests) == before + 1


@both
def test_a_tenants_own_refusal_does_not_hide_an_empty_reply(service, openai, stream):
    service.add("curt", "delivery.md", "Delivery costs £4.50.")
    openai.reply = ""
    assert service.ask("curt", COST, stream).status_code == 502


@pytest.mark.parametrize(
    ("rest", "headers", "retryable"),
    [
        ('data: {"error": {"message": "busy", "type": "server_error"}}\n\n', {}, True),
        ("", {"Content-Length": 9999, "Connection": "close"}, True),
        ("data: {torn\n\n", {}, False),
    ],
)
def test_a_stream_that_breaks_ends_with_an_error_event(service, openai, rest, headers, retryable):
    first = json.dumps({"choices": [{"index": 0, "delta": {"role": "assistant", "content": "It "}}]})
    openai.reply = Raw(
        body=f"data: {first}\n\n{rest}".encode(), headers={"Content-Type": "text/event-stream"} | headers
    )
    token, (name, data) = events(service.ask("acme", COST, stream=True))
    assert (token, name, data["error"]["retryable"]) == (("token", {"text": "It "}), "error", retryable)
    [record] = service.decisions("acme", limit=1)
    assert record["failure"] and record["tenant"] == "acme"


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("size", "status"), [(20_000, 200), (20_001, 413)])
def test_the_size_limit(service, chunked, size, status):
    body = json.dumps({"question": COST}).ljust(size).encode()
    content = (body[at : at + 999] for at in range(0, size, 999)) if chunked else body
    assert service.send("acme", "documents/ask", content=content).status_code == status


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("documents/ask", "{"),
        ("documents/ask", '{"question": " "}'),
        ("documents/ask", r'{"question": "\ud800"}'),
        ("documents/ask", '{"question": "Why?", "top_k": 0}'),
        ("documents/ask", '{"question": "Why?", "topk": 3}'),
        ("documents", r'{"file_name": "a.md", "text": "\ufeff\n"}'),
    ],
)
def test_a_bad_body_gets_422(service, route, body):
    reply = service.send("acme", route, content=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (422, "bad_request")


def test_nothing_crosses_between_tenants_under_load(service, servers):
    documents = {
        o: service.add(o, "delivery.md", f"Delivery costs {price}.")["document_id"] for o, price in CROWD.items()
    }
    service.answer("acme", CAPITAL)  # Were the cache shared, nobody would search after this.
    searches = len(servers[1].queries)

    def work(job):
        turn, owner = job
        if turn % 4 == 3:
            service.add(owner, "delivery.md", f"Delivery costs {CROWD[owner]}.")
        elif turn % 4 == 2:
            assert "Canberra" in service.answer(owner, CAPITAL, stream=turn > 8)["answer"]
        else:
            answer = service.answer(owner, COST, stream=turn % 4 == 1)
            assert re.findall(r"£\d+", answer["answer"]) == [CROWD[owner]]
            assert [source["document_id"] for source in answer["sources"]] == [documents[owner]]

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(work, [(turn, owner) for turn in range(20) for owner in CROWD]))
    assert len(set(documents.values())) == 3
    assert len(servers[1].queries) - searches == 3  # Each tenant's search is cached, and for that tenant alone.
    for owner, price in CROWD.items():
        records = service.decisions(owner)
        assert [record["tenant"] for record in records] == [owner] * 15
        assert set(re.findall(r"£\d+", json.dumps(records, ensure_ascii=False))) == {price}
        assert any(record["usage"]["grade_cache_hits"] for record in records)


def test_equal_texts_do_not_share_cached_grades(service):
    for owner, cached in [("editor", False), ("acme", False), ("acme", True)]:
        service.add(owner, "hours.md", "The shop opens at nine.")
        service.answer(owner, "When does the shop open?", top_k=1)
        assert bool(service.decisions(owner, limit=1)[0]["usage"]["grade_cache_hits"]) is cached


@pytest.mark.parametrize("text", ["", " \\n"])
def test_a_blank_document_is_called_blank(service, text):
    reply = service.send("acme", "documents", content=f'{{"file_name": "a.md", "text": "{text}"}}')
    assert reply.json()["error"]["message"].endswith("the document is blank. Send its text")


def test_only_its_owner_deletes_a_document(service):
    route = "documents/" + service.add("editor", "parking.md", "Parking costs £8.")["document_id"]
    assert [service.send(owner, route, "DELETE").status_code for owner in ("acme", "empty")] == [404, 404]
    assert "£8" in service.answer("editor", "How much does parking cost?")["answer"]
    assert [service.send("editor", route, "DELETE").status_code for _ in range(2)] == [204, 404]
    assert "£8" not in service.answer("editor", "How much does parking cost?")["answer"]


@both
def test_an_invisible_question_is_a_bad_request(service, stream):
    reply = service.ask("acme", "\u200b\u2060\u3164", stream)
    assert reply.status_code == 422 and "no visible character" in reply.json()["error"]["message"]


def test_a_locked_store_is_worth_retrying(service):
    service.answer("acme", COST)
    with closing(sqlite3.connect(service.output.parent / "service-data" / "state.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        reply = service.ask("acme", COST)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["retryable"]) == (503, "store_unavailable", True)
