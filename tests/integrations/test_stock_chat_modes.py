import asyncio

import pytest
from llama_index.core.chat_engine import CondenseQuestionChatEngine

from llama_index_crag import CorrectivePostprocessor, CorrectiveQueryEngine, correction_of, corrections_of
from tests.support.parts import BAD, GOOD, QUESTION, FixedSource, WordGrader, texts
from tests.support.versions import needs_empty_index, not_on_core_0_12

BEST = pytest.param("best", marks=not_on_core_0_12("makes an agent of this mode, which needs an LLM that calls tools"))
MODES = [BEST, "context", "condense_plus_context", "condense_question"]


@pytest.fixture(params=["chat", "achat", "stream_chat", "astream_chat"])
def say(request):
    async def awaited(engine, message):
        response = await getattr(engine, request.param)(message)
        if request.param == "achat":
            return response, str(response)
        return response, "".join([token async for token in response.async_response_gen()])

    def run(engine, message):
        if request.param.startswith("a"):
            return asyncio.run(awaited(engine, message))
        response = getattr(engine, request.param)(message)
        return response, str(response) if request.param == "chat" else "".join(response.response_gen)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("chat_mode", MODES)
@pytest.mark.parametrize(("name", "evidence"), [("meals", [GOOD]), ("vans", [])])
def test_a_chat_response_carries_its_correction(say, chat_mode, name, evidence, indexes, corrector, llm):
    response, text = say(indexes[name].as_chat_engine(chat_mode, node_postprocessors=[corrector]), QUESTION)
    (correction,) = corrections_of(response)
    assert (text.strip(), texts(correction), correction.refused) == ("It does.", evidence, not evidence)
    assert BAD not in llm.prompts[-1]


@pytest.mark.slow
@pytest.mark.parametrize("message", ["hi", "thanks, that helps"])
@pytest.mark.parametrize("retrieved", [True, pytest.param(False, marks=needs_empty_index)])
def test_small_talk_is_neither_searched_nor_refused(say, message, retrieved, indexes, llm):
    grader, web = WordGrader(), FixedSource(GOOD)
    index = indexes["vans"] if retrieved else type(indexes["vans"])([])
    engine = index.as_chat_engine("context", node_postprocessors=[CorrectivePostprocessor(grader, web)])
    response, text = say(engine, message)
    assert (text.strip(), correction_of(response).refused, web.queries, grader.calls) == ("It does.", False, [], [])
    assert "found nothing" not in llm.prompts[-1]


def test_our_engines_refusal_survives_condensing(say, indexes, corrector):
    engine = CorrectiveQueryEngine.from_index(indexes["vans"], corrector)
    response, _ = say(CondenseQuestionChatEngine.from_defaults(engine), QUESTION)
    assert (correction_of(response).refused, response.source_nodes) == (True, [])


def test_simple_mode_has_no_correction(call, indexes, corrector):
    engine = indexes["meals"].as_chat_engine("simple", node_postprocessors=[corrector])
    assert corrections_of(call(engine, "chat", QUESTION)) == []
