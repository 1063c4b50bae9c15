"""Servers echo the keys, which have no telling prefix, in errors and in results."""

import logging
import pickle

import pytest
from llama_index.core.callbacks import CallbackManager, CBEventType, LlamaDebugHandler
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.instrumentation.span_handlers import NullSpanHandler

from llama_index_crag import CorrectivePostprocessor
from llama_index_crag.graders import LLMGrader
from tests.support.nodes import nodes
from tests.support.parts import GOOD, QUESTION
from tests.support.servers import FakeOpenAI, FakeTavily, Raw, result, tavily_error

OPENAI, TAVILY = "first0secret0of0this0test", "second0secret0of0this0test"


@pytest.fixture
def traced(monkeypatch):
    """Every span and event as text, but those of LlamaIndex's LLM itself, which hold the server's raw reply."""
    seen = []

    class Spans(NullSpanHandler):
        def span_enter(self, id_, *args, **kwargs):
            if not id_.startswith("OpenAI."):
                seen.append(repr((id_, args, kwargs)))

        span_exit = span_drop = span_enter

    class Events(BaseEventHandler):
        def handle(self, event, **kwargs):
            if not (event.span_id or "").startswith("OpenAI."):
                seen.append(repr(event))

    monkeypatch.setattr(get_dispatcher(), "span_handlers", [Spans()])
    monkeypatch.setattr(get_dispatcher(), "event_handlers", [Events()])
    return seen


def echoing(request):
    if "<passage" not in request.prompt:
        return f"dahl sesame {OPENAI}"
    return f'{{"grades": [{{"id": "P1", "reason": "{OPENAI}", "score": {int("Found" in request.prompt)}}}]}}'


@pytest.mark.slow
@pytest.mark.parametrize("llm_fails", [False, True])
@pytest.mark.parametrize("search_fails", [False, True])
def test_no_key_is_in_anything_that_we_produce(call, caplog, traced, llm_fails, search_fails):
    caplog.set_level(logging.DEBUG, "llama_index_crag")
    reply = Raw(401, {"error": {"message": f"Wrong: {OPENAI}"}}) if llm_fails else echoing
    page = result(f"Found {TAVILY}. {GOOD}", TAVILY, f"https://example.org/{TAVILY}")
    debug = LlamaDebugHandler(print_trace_on_end=False)
    with FakeOpenAI(reply) as openai, FakeTavily(tavily_error(401, TAVILY) if search_fails else [page]) as tavily:
        llm, source = openai.llm(api_key=OPENAI), tavily.source(TAVILY)
        grader = LLMGrader(llm)
        corrector = CorrectivePostprocessor(grader, source, llm, callback_manager=CallbackManager([debug]))
        corrections = [call(corrector, "correct", QUESTION, local) for local in ([], nodes("Soup is hot."))]
        passed_on = call(corrector, "postprocess_nodes", [], query_str=QUESTION)
    assert OPENAI in openai.requests[0].headers["authorization"]
    assert TAVILY in tavily.requests[0].headers["authorization"]
    # LlamaIndex's LLM reports its own calls and failures, with the server's raw reply.
    events = [e for e in debug.get_events() if e.event_type not in (CBEventType.LLM, CBEventType.EXCEPTION)]
    assert events
    assert traced
    objects = [corrector, grader, source, *corrections, passed_on]
    places = {
        "repr": [(repr(each), str(each)) for each in objects],
        "pickle": [pickle.dumps(each) for each in objects],
        "json": [corrector.to_json(), *(node.node.to_json() for node in passed_on)],
        "explain": [correction.explain() for correction in corrections],
        "log": [caplog.text, *map(vars, caplog.records)],
        "callbacks": events,
        "instrumentation": traced,
        "searches": tavily.queries,
        "prompts": openai.prompts,
    }
    assert [name for name, found in places.items() if OPENAI in repr(found) or TAVILY in repr(found)] == []
