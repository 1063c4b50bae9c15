import asyncio
import copy
import gc
import json
import pickle
from pathlib import Path

import pytest
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.schema import QueryBundle

from llama_index_crag import (
    DEFAULT_REFUSAL,
    CorrectivePostprocessor,
    CorrectiveQueryEngine,
    Policy,
    Refiner,
    correction_of,
    tenant,
)
from llama_index_crag.errors import GradingError
from llama_index_crag.graders import Grade, Grader
from llama_index_crag.monitoring import CorrectionEvent, Monitor, read_log
from tests.sources.indexes import ANSWER, GAP_QUERY, corpus, index_of, query, retriever_of
from tests.support.llms import ScriptedLLM
from tests.support.nodes import node, nodes
from tests.support.parts import BAD, GOOD, QUESTION, BrokenGrader, FixedRetriever, FixedSource, WordGrader
from tests.support.responses import ask

SAMPLE = Path(__file__).parents[1] / "samples" / "log-1.jsonl"


@pytest.fixture
def events():
    seen = []

    class Handler(BaseEventHandler):
        def handle(self, event, **kwargs):
            if isinstance(event, CorrectionEvent):
                seen.append(event)

    root = get_dispatcher()
    root.add_event_handler(Handler())
    yield seen
    root.event_handlers.pop()


def watched(text=GOOD, reply="Yes, it does.", llm=None, **options):
    records = []
    corrector = CorrectivePostprocessor(WordGrader(), monitor=Monitor(records.append, text=True))
    retriever = FixedRetriever(nodes(text))
    return CorrectiveQueryEngine.from_args(
        retriever, llm or ScriptedLLM(reply), corrector=corrector, **options
    ), records


def searched(call):
    records = []
    source = FixedSource(f"{GOOD} {BAD} Parking is free. We open at nine.")
    corrector = CorrectivePostprocessor(
        WordGrader(), source, refiner=Refiner(unit="sentence"), monitor=Monitor(records.append, text=True)
    )
    with tenant("acme"):
        call(corrector, "correct", QUESTION, [node(" ", "blank"), node(BAD, "vans", file_name="vans.md")])
    return records, source


def test_a_record_holds_whole_passages_and_where_they_came_from(call):
    [record], source = searched(call)
    [local], [found] = record["grades"], record["hops"][0]["grades"]
    assert (record["tenant"], record["verdict"], record["final_verdict"]) == ("acme", "incorrect", "correct")
    assert (local["document"], local["text"], local["kept"]) == ("vans.md", BAD, 0)
    assert (found["url"], found["text"]) == ("https://example.org/web/0", source.texts[0])
    assert 0 < found["kept"] < found["size"]
    assert record["seconds"] >= record["stages"][0]["seconds"] > 0


def test_format_1_is_still_read_and_written(call):
    def lasting(record):
        return {**record, "id": "", "time": "", "seconds": 0, "stages": [s["name"] for s in record["stages"]]}

    assert [lasting(r) for r in read_log(SAMPLE)] == [lasting(r) for r in searched(call)[0]]


@pytest.mark.parametrize("text", [False, True])
def test_text_is_logged_only_on_request(mode, events, tmp_path, text):
    class Quoting(Grader):
        def grade(self, question, nodes):
            return [Grade(0.5, n.text, warning=question) for n in nodes]

    sources = [FixedSource(error=RuntimeError("zerror")), FixedSource("About zweb.")]
    corrector = CorrectivePostprocessor(Quoting(), sources, monitor=Monitor(tmp_path / "log", text=text))
    retriever = FixedRetriever(nodes("About zpassage."))
    ask(mode, CorrectiveQueryEngine.from_args(retriever, ScriptedLLM("zanswer"), corrector=corrector), "Who is zasked?")
    [event] = events
    assert list(read_log(tmp_path / "log")) == [event.record]
    for logged in ((tmp_path / "log").read_text(), json.dumps(event.model_dump(), default=str)):
        assert {word in logged for word in ("zerror", "zweb", "zpassage", "zanswer", "zasked")} == {text}


@pytest.mark.parametrize(
    ("path", "document"),
    [("/site/leave/index.md", "leave/index.md"), (r"C:\pay\README.md", "pay/README.md"), ("/site/pay.md", "pay.md")],
)
def test_a_file_that_every_folder_has_is_logged_with_its_folder(path, document):
    [node], records = nodes(GOOD), []
    node.metadata.update(file_path=path, file_name=document.rpartition("/")[2])
    CorrectivePostprocessor(WordGrader(), monitor=records.append).correct(QUESTION, [node])
    assert [grade["document"] for grade in records[0]["grades"]] == [document]


def test_the_event_needs_no_monitor(call, events):
    evidence = call(CorrectivePostprocessor(WordGrader()), "postprocess_nodes", nodes(GOOD), query_str=QUESTION)
    assert [e.record["id"] for e in events] == [correction_of(evidence).id]
    assert events[0].span_id and "sesame" not in json.dumps(events[0].record)


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("text", "reply", "refused"), [(GOOD, "Yes, it does.", False), (GOOD, DEFAULT_REFUSAL, True), (BAD, "No.", True)]
)
def test_the_engine_logs_once_after_the_answer(mode, streaming, text, reply, refused):
    engine, records = watched(text, reply, streaming=streaming)
    response, answer = ask(mode, engine, QUESTION)
    expected = [(correction_of(response).id, answer, refused, "")]
    del response
    gc.collect()
    assert [(r["id"], r["answer"], r["refused"], r["failure"]) for r in records] == expected


@pytest.mark.slow
@pytest.mark.parametrize(("read", "answer"), [(0, ""), (1, "Yes, ")])
def test_an_abandoned_stream_is_logged(mode, read, answer):
    engine, records = watched(streaming=True)

    async def leave():
        response = await engine.aquery(QUESTION) if mode == "async" else engine.query(QUESTION)
        for _ in range(read):
            await anext(response.response_gen) if mode == "async" else next(response.response_gen)
        assert not records

    asyncio.run(leave())
    gc.collect()
    assert [(r["answer"], r["failure"]) for r in records] == [(answer, "abandoned")]


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_a_failing_generator_is_logged(mode, streaming):
    class Dropping(ScriptedLLM):
        def stream_complete(self, prompt, formatted=False, **kwargs):
            yield next(ScriptedLLM("Yes, it does.").stream_complete(prompt))
            raise self.reply

    engine, records = watched(llm=Dropping(ConnectionError("gone")), streaming=streaming)
    with pytest.raises(ConnectionError):
        ask(mode, engine, QUESTION)
    gc.collect()
    assert [(r["verdict"], r["failure"]) for r in records] == [("correct", "ConnectionError")]


def test_two_steps_and_a_blank_question_log_once_each(call):
    engine, records = watched()
    call(engine, "synthesize", QueryBundle(QUESTION), call(engine, "retrieve", QUESTION))
    with pytest.raises(ValueError, match="blank"):
        call(engine, "query", " ")
    assert [(r["failure"], r["refused"]) for r in records] == [("", False), ("ValueError", False)]


def test_a_batch_logs_each_pair_even_if_it_fails(call):
    records = []
    corrector = CorrectivePostprocessor(WordGrader(), monitor=records.append)
    call(corrector, "correct_many", [(QUESTION, nodes(GOOD)), (" ", nodes(GOOD)), (QUESTION, nodes(GOOD))])
    assert sorted(r["failure"] for r in records) == ["", "", "ValueError"]


def test_a_grading_error_is_logged(call):
    records = []
    corrector = CorrectivePostprocessor(BrokenGrader(), policy=Policy(ungraded="raise"), monitor=records.append)
    with pytest.raises(GradingError):
        call(corrector, "correct", QUESTION, nodes(GOOD))
    assert [(r["failure"], r["ungraded"]) for r in records] == [("GradingError", True)]


def test_a_failing_sink_harms_neither_the_query_nor_the_next_sink(call, caplog, tmp_path):
    records = []
    corrector = CorrectivePostprocessor(WordGrader(), monitor=Monitor(tmp_path, dict.clear, records.append))
    assert call(corrector, "correct", QUESTION, nodes(GOOD)).nodes
    assert records[0]["verdict"] == "correct"
    assert "The sink JsonLines failed" in caplog.text


def test_copies_keep_their_monitor_and_mode(tmp_path):
    corrector = CorrectivePostprocessor(WordGrader(), shadow=True, monitor=tmp_path / "new" / "log")
    for twin in (pickle.loads(pickle.dumps(corrector)), copy.deepcopy(corrector)):
        twin.correct(QUESTION, nodes(GOOD))
    assert [r["shadow"] for r in read_log(tmp_path / "new" / "log")] == [True, True]


@pytest.mark.parametrize("sink", [True, Monitor, asyncio.sleep])
def test_what_is_no_sink_is_refused(sink):
    with pytest.raises(TypeError, match="A sink is"):
        CorrectivePostprocessor(WordGrader(), monitor=sink)


@pytest.mark.parametrize("text", [False, True])
def test_looks_are_logged_apart_from_searches_and_their_words_only_with_text(mode, text):
    records, llm = [], ScriptedLLM(f"[PARTIAL: {GAP_QUERY}]\nRice, at least.")
    corrector = CorrectivePostprocessor(WordGrader(), FixedSource(BAD), monitor=Monitor(records.append, text=text))
    query(mode, retriever_of(index_of(corpus("gap query"))), corrector, llm)
    [record] = records
    assert (record["outcome"], record["refused"]) == ("answered_in_part", False)
    assert [(look["source"], "after_refusal" in look) for look in record["looks"]] == [
        ("index", False),
        ("index", True),
    ]
    [added] = [grade for grade in record["looks"][1]["grades"] if grade["kept"]]
    [[result]] = [hop["grades"] for hop in record["hops"]]
    assert (added.get("text"), result.get("text")) == ((ANSWER, BAD) if text else (None, None))
    assert (result["url"], GAP_QUERY in json.dumps(record)) == ("https://example.org/web/0", text)


def test_a_query_without_a_look_has_no_such_key():
    engine, records = watched()
    engine.query(QUESTION)
    assert "looks" not in records[0]
