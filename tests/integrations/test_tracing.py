"""What the real OpenInference instrumentor exports."""

import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.span_handlers import NullSpanHandler, SimpleSpanHandler
from openinference.instrumentation import TraceConfig
from openinference.instrumentation.llama_index import LlamaIndexInstrumentor, __version__
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from llama_index_crag import (
    CheckAnswer,
    CorrectivePostprocessor,
    CorrectiveQueryEngine,
    Limits,
    Policy,
    Shadow,
    correction_of,
)
from llama_index_crag.chat import CorrectiveChatEngine
from llama_index_crag.errors import GradingError
from llama_index_crag.graders import LLMGrader
from llama_index_crag.monitoring import Monitor
from llama_index_crag.runtime.tracing import Tracer
from tests.support.llms import ScriptedLLM, script
from tests.support.nodes import nodes
from tests.support.parts import BAD, GOOD, QUESTION, WEAK, BrokenGrader, FixedRetriever, FixedSource, WordGrader
from tests.support.responses import ask

ANSWER = "The dahl contains sesame oil. It has 900 calories."


def name_of(span):
    """One name for the sync and the async span of a whole correction."""
    return re.sub(r"^CorrectivePostprocessor\.a?(?=correct)", "crag.", span.name) if span else ""


class Traces:
    def __init__(self, **options):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        LlamaIndexInstrumentor().instrument(tracer_provider=self.provider, **options)

    def ours(self, name=""):
        """In the order in which they ended."""
        return [span for span in self.exporter.get_finished_spans() if name_of(span).startswith(f"crag.{name}")]

    def parent_of(self, span):
        spans = {each.context.span_id: each for each in self.exporter.get_finished_spans()}
        return span.parent and spans[span.parent.span_id]

    def edges(self):
        return sorted((name_of(self.parent_of(span)), name_of(span)) for span in self.ours())

    def attributes(self, name):
        return [
            {key.removeprefix("crag."): value for key, value in span.attributes.items() if key.startswith("crag.")}
            for span in self.ours()
            if name_of(span) == f"crag.{name}"
        ]

    def text(self):
        return " ".join(span.to_json() for span in self.ours())


@pytest.fixture
def start_tracing():
    yield Traces
    LlamaIndexInstrumentor().uninstrument()


@pytest.fixture
def traces(start_tracing):
    return start_tracing()


def engine_of(*texts, streaming=False, grader=None, **options):
    """By default the retrieval is Ambiguous, so that a sync query refines on one thread and searches on another."""
    options.setdefault("fallback", [FixedSource(name="down", error=OSError("no dahl here")), FixedSource(GOOD)])
    return CorrectiveQueryEngine.from_args(
        FixedRetriever(nodes(*texts or (WEAK, BAD))),
        ScriptedLLM(ANSWER),
        corrector=CorrectivePostprocessor(grader or WordGrader(), **options),
        check_answer=CheckAnswer(judge=None),
        streaming=streaming,
    )


def edges_under(query):
    steps = [("crag.correct", f"crag.{step}") for step in ("grade", "refine", "refine", "search", "search")]
    return sorted([(query, "crag.correct"), (query, "crag.check"), *steps, ("crag.search", "crag.grade")])


@pytest.mark.slow
@pytest.mark.parametrize("deadline", [None, 60])
def test_each_step_is_a_child_of_the_query(traces, mode, deadline):
    ask(mode, engine_of(limits=Limits(deadline=deadline)), QUESTION)
    assert traces.edges() == edges_under(f"CorrectiveQueryEngine._{'a' * (mode == 'async')}query")
    assert len({span.context.trace_id for span in traces.exporter.get_finished_spans()}) == 1


@pytest.mark.skipif(__version__.startswith("4.3."), reason="This OpenInference ends a query's span before its stream.")
def test_a_streams_check_is_a_child_of_its_query(traces, mode):
    assert ask(mode, engine_of(streaming=True), QUESTION)[1] == ANSWER
    assert traces.edges() == edges_under(f"CorrectiveQueryEngine._{'a' * (mode == 'async')}query")


def test_a_chat_streams_while_it_is_traced(traces, mode):
    async def awaited():
        return [token async for token in (await chat.astream_chat(QUESTION)).async_response_gen()]

    chat = CorrectiveChatEngine(engine_of())
    assert "".join(asyncio.run(awaited()) if mode == "async" else chat.stream_chat(QUESTION).response_gen) == ANSWER
    assert traces.attributes("check")[0]["id"] == traces.attributes("correct")[0]["id"]


def test_a_chats_steps_are_children_of_its_turn(traces, call):
    assert str(call(CorrectiveChatEngine(engine_of()), "chat", QUESTION)) == ANSWER
    assert traces.edges() == edges_under(f"CorrectiveChatEngine.{'a' * (call.mode == 'async')}chat")


@pytest.mark.parametrize("hidden", [False, True])
def test_verdicts_scores_and_sizes_are_attributes(start_tracing, mode, hidden):
    traces = start_tracing(config=TraceConfig(hide_inputs=hidden, hide_outputs=hidden))
    correction = correction_of(ask(mode, engine_of(), QUESTION)[0])
    retrieved, found = traces.attributes("grade")
    assert retrieved == {
        "grader": "WordGrader",
        "verdict": "ambiguous",
        "confidence": 0.5,
        "ungraded": False,
        "nodes": 2,
        "characters": len(WEAK + BAD),
        "ungraded_nodes": 0,
        "scores": (0.5, 0.0),
        "verdicts": ("ambiguous", "incorrect"),
        "sizes": (len(WEAK), len(BAD)),
    }
    assert (found["verdict"], found["scores"]) == ("correct", (0.9,))
    searches = [(each["source"], each["outcome"], each["characters"]) for each in traces.attributes("search")]
    assert searches == [("down", "failed", 0), ("web", "found", len(GOOD))]
    [whole], [check] = traces.attributes("correct"), traces.attributes("check")
    assert (whole["id"], whole["verdict"], whole["final_verdict"]) == (correction.id, "ambiguous", "correct")
    kept = sum(grade.kept for grade in correction.all_grades)
    assert whole["kept_characters"] == sum(each["kept_characters"] for each in traces.attributes("refine")) == kept > 0
    assert (check["sentences"], check["unsupported"]) == (2, 1)
    if not hidden:
        assert json.loads(traces.ours("check")[0].attributes["output.value"]) == check


@pytest.mark.parametrize("text", [False, True])
def test_text_is_there_only_if_the_monitor_asks_for_it(traces, mode, text):
    ask(mode, engine_of(monitor=Monitor(text=text)), QUESTION)
    quotes = [QUESTION, GOOD, "has sesame", "no dahl here", "900 calories"]
    assert [quote in traces.text() for quote in quotes] == [text] * len(quotes)
    assert ("dahl" in traces.text()) is text


def test_a_failing_step_is_an_error_without_text_and_the_caller_gets_the_real_one(traces, call):
    with pytest.raises(GradingError, match="out of memory"):
        call(CorrectivePostprocessor(BrokenGrader(), policy=Policy(ungraded="raise")), "correct", QUESTION, nodes(GOOD))
    [span] = traces.ours("correct")
    assert not span.status.is_ok and "GradingError" in span.status.description
    assert "out of memory" not in traces.text()
    assert [(each["ungraded_nodes"], each["scores"]) for each in traces.attributes("grade")] == [(1, ())]


def test_a_grading_llms_call_is_a_child_of_the_grading(traces, mode):
    ask(mode, engine_of(GOOD, grader=LLMGrader(ScriptedLLM(script("sesame")))), QUESTION)
    first = next(span for span in traces.exporter.get_finished_spans() if span.name == "ScriptedLLM.complete")
    assert traces.parent_of(first).name == "crag.grade"


def test_queries_that_overlap_keep_their_own_traces(traces, mode):
    together = threading.Barrier(4)

    def search(query):
        together.wait(30)
        return [GOOD]

    engine = engine_of(fallback=search)

    async def gathered():
        return await asyncio.gather(*map(engine.aquery, [QUESTION] * 4))

    with ThreadPoolExecutor(4) as pool:
        responses = asyncio.run(gathered()) if mode == "async" else list(pool.map(engine.query, [QUESTION] * 4))
    steps = {span.context.trace_id: [] for span in traces.ours()}
    for span in traces.ours():
        steps[span.context.trace_id].append(name_of(span).removeprefix("crag."))
    wanted = ["check", "correct", "grade", "grade", "refine", "refine", "search"]
    assert [sorted(names) for names in steps.values()] == [wanted] * 4
    assert {each["id"] for each in traces.attributes("correct")} == {correction_of(r).id for r in responses}


def test_a_batch_is_one_trace(traces, call):
    corrector = CorrectivePostprocessor(WordGrader(), policy=Policy(incorrect="clarify"))
    call(corrector, "correct_many", [(QUESTION, nodes(GOOD)), (QUESTION, nodes(BAD))])
    children = [child for parent, child in traces.edges() if parent == "crag.correct_many"]
    assert children == ["crag.clarify", "crag.correct", "crag.correct", "crag.grade_batch"]
    assert traces.attributes("correct_many") == [{"questions": 2, "refusals": 1}]


def test_grading_in_the_background_is_traced_under_the_querys_id(traces, mode):
    engine = engine_of(GOOD, shadow=Shadow())
    correction = correction_of(ask(mode, engine, QUESTION)[0])
    assert engine.corrector.flush()
    [whole], [check] = traces.attributes("correct"), traces.attributes("check")
    assert (whole["id"], check["id"], whole["shadow"], whole["verdict"]) == (correction.id,) * 2 + (True, "correct")
    assert name_of(traces.parent_of(traces.ours("grade")[0])) == "crag.correct"


def test_another_kind_of_handler_leaves_the_users_own_span_alone(monkeypatch, mode):
    handler = SimpleSpanHandler()
    monkeypatch.setattr(get_dispatcher(), "span_handlers", [handler])
    with TracerProvider().get_tracer("app").start_as_current_span("request") as request:
        ask(mode, engine_of(), QUESTION)
    assert sum(span.id_.startswith(("crag.", "CorrectivePostprocessor.")) for span in handler.completed_spans) == len(
        edges_under("")
    )
    assert not request.attributes


def test_a_failing_handler_fails_no_query(monkeypatch, mode):
    class Failing(NullSpanHandler):
        def span_enter(self, id_, *args, **kwargs):
            heard.append(id_)
            raise RuntimeError("the collector is down")

        span_exit = span_drop = span_enter

    heard = []
    monkeypatch.setattr(get_dispatcher(), "span_handlers", [Failing()])
    assert ask(mode, engine_of(), QUESTION)[1] == ANSWER
    assert any(id_.startswith("crag.search") for id_ in heard)


def test_no_span_is_made_while_nobody_listens(monkeypatch, mode):
    monkeypatch.delattr(Tracer, "span")
    assert ask(mode, engine_of(), QUESTION)[1] == ANSWER
