from dataclasses import replace

import pytest
from pydantic import BaseModel

from llama_index_crag import (
    DEFAULT_REFUSAL,
    CheckAnswer,
    CorrectivePostprocessor,
    CorrectiveQueryEngine,
    Freshness,
    Policy,
    correction_of,
)
from llama_index_crag.answer.check import OPENING
from llama_index_crag.monitoring import Monitor
from tests.support.llms import ScriptedLLM
from tests.support.nodes import node
from tests.support.parts import FixedRetriever, FixedSource, WordGrader
from tests.support.responses import ask

QUESTION = "How much sesame is in the dahl?"
TRUE, FALSE = "It has five grams of sesame.", "It costs **£12**."
BOTH = f"{TRUE} {FALSE}"


def engine_of(reply, check=True, *, given=None, correcting=None, **options):
    """With the rules alone, whichever models this machine has."""
    if check is True or isinstance(check, CheckAnswer):
        check = CheckAnswer(judge=None) if check is True else replace(check, judge=None)
    retriever = FixedRetriever([given or node("The dahl has 5 g of sesame.")])
    corrector = CorrectivePostprocessor(WordGrader(), **correcting or {})
    llm = reply if isinstance(reply, ScriptedLLM) else ScriptedLLM(reply)
    return CorrectiveQueryEngine.from_args(retriever, llm, corrector=corrector, check_answer=check, **options)


def unsupported(mode, engine, question=QUESTION):
    return correction_of(ask(mode, engine, question)[0]).unsupported


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("text", [False, True])
def test_failing_sentences_are_flagged_and_logged(mode, streaming, text):
    records = []
    engine = engine_of(BOTH, streaming=streaming, correcting={"monitor": Monitor(records.append, text=text)})
    response, answer = ask(mode, engine, QUESTION)
    assert (answer, correction_of(response).unsupported) == (BOTH, (FALSE,))
    assert [(r["unsupported"], FALSE in str(r)) for r in records] == [(1, text)]


def test_it_is_off_by_default_and_survives_another_retriever(mode):
    assert unsupported(mode, engine_of(BOTH, False)) == ()
    assert unsupported(mode, engine_of(BOTH).with_retriever(FixedRetriever([node("5 g sesame")]))) == (FALSE,)


def test_only_metadata_that_the_generator_saw_counts(mode):
    given = node("The dahl has 5 g of sesame.", price="12")
    assert unsupported(mode, engine_of(BOTH, given=given)) == ()
    given.node.excluded_llm_metadata_keys.append("price")
    assert unsupported(mode, engine_of(BOTH, given=given)) == (FALSE,)


def test_refusals_small_talk_and_the_stale_note_pass(mode):
    assert unsupported(mode, engine_of("Please call 555.", refusal="Please call 555.")) == ()
    assert unsupported(mode, engine_of("Hello, I am Okafor."), "hi") == ()
    old = node("The dahl has 5 g of sesame.", date="2001-01-01")
    judge = ScriptedLLM('{"unsupported": []}')
    stale = {"freshness": Freshness(30, on_failure="answer")}
    response, answer = ask(mode, engine_of(TRUE, CheckAnswer(llm=judge), given=old, correcting=stale), QUESTION)
    assert "This rests on" in answer
    assert "This rests on" not in judge.prompts[0]
    assert correction_of(response).unsupported == ()


@pytest.mark.parametrize("opening", ["[PARTIAL: price in 2031]\n", f"{DEFAULT_REFUSAL} "])
def test_a_partial_answer_is_checked_without_its_gap_line(mode, streaming, opening):
    correction = correction_of(ask(mode, engine_of(opening + BOTH, streaming=streaming), QUESTION)[0])
    assert (correction.outcome, correction.unsupported) == ("answered_in_part", (FALSE,))


def test_structured_fields_are_checked(mode):
    class Amount(BaseModel):
        """An amount."""

        grams: int
        price: float
        notes: list[str]

    reply = '{"grams": 5, "price": 3.5, "notes": ["It has sesame.", "Ask Okafor."]}'
    assert unsupported(mode, engine_of(reply, output_cls=Amount)) == ("3.5", "Ask Okafor.")


def test_refuse(mode):
    response, answer = ask(mode, engine_of(BOTH, CheckAnswer("refuse")), QUESTION)
    correction = correction_of(response)
    assert (answer, correction.refused, correction.unsupported) == (DEFAULT_REFUSAL, True, (FALSE,))
    assert ask(mode, engine_of(TRUE, CheckAnswer("refuse")), QUESTION)[1] == TRUE


@pytest.mark.parametrize(("found", "left"), [("The sesame dahl costs £12.", ()), ("Vans cost £12.", (FALSE,))])
def test_retry_searches_and_regenerates_once(mode, found, left):
    llm, web, records = ScriptedLLM(BOTH), FixedSource(found), []
    engine = engine_of(llm, CheckAnswer("retry"), correcting={"fallback": web, "monitor": records.append})
    correction = correction_of(ask(mode, engine, QUESTION)[0])
    assert (correction.unsupported, len(llm.prompts), len(web.queries)) == (left, 2, 1)
    assert "12" not in web.queries[0]
    assert [record["hops"][0]["source"] for record in records] == ["web"]


def test_a_failing_retry_keeps_the_first_answer_and_a_policy_may_bar_its_search(mode):
    web, replies = FixedSource(TRUE), [BOTH]
    correcting = {"fallback": web, "policy": Policy(incorrect="refuse")}
    response, answer = ask(
        mode, engine_of(lambda _: replies.pop(), CheckAnswer("retry"), correcting=correcting), QUESTION
    )
    assert (answer, correction_of(response).unsupported, web.queries) == (BOTH, (FALSE,), [])


def test_retry_without_a_fallback_asks_the_retriever_and_cautions_the_generator(mode):
    engine = engine_of(lambda prompt: TRUE if "earlier answer" in prompt else BOTH, CheckAnswer("retry"))
    response, answer = ask(mode, engine, QUESTION)
    correction = correction_of(response)
    assert (answer, correction.unsupported, len(correction.nodes)) == (TRUE, (), 1)
    assert [hop.source for hop in correction.hops] == ["retry"]


@pytest.mark.parametrize("choice", ["retry", "refuse"])
@pytest.mark.parametrize("options", [{"streaming": True}, {"correcting": {"shadow": True}}])
def test_a_stream_and_shadow_mode_are_only_flagged(mode, choice, options):
    llm = ScriptedLLM(BOTH)
    response, answer = ask(mode, engine_of(llm, CheckAnswer(choice), **options), QUESTION)
    assert (answer, correction_of(response).unsupported, len(llm.prompts)) == (BOTH, (FALSE,), 1)


@pytest.mark.parametrize("streaming", [False, True])
def test_the_correctors_llm_adds_to_the_local_check_in_one_call(mode, streaming):
    judge = ScriptedLLM('```json\n{"unsupported": [3]}\n```')
    engine = engine_of(f"{BOTH} It is vegan.", correcting={"llm": judge}, streaming=streaming)
    correction = correction_of(ask(mode, engine, QUESTION)[0])
    assert (correction.unsupported, correction.usage.llm_calls) == ((FALSE, "It is vegan."), 1)
    assert [prompt.startswith(OPENING) for prompt in judge.prompts] == [True]
    assert unsupported(mode, engine_of(f"{BOTH} It is vegan.", CheckAnswer(llm=False), correcting={"llm": judge})) == (
        FALSE,
    )


@pytest.mark.parametrize("reply", [RuntimeError("down"), "All good!", '{"unsupported": [9]}'])
def test_a_failing_llm_keeps_the_local_result(mode, reply):
    correction = correction_of(ask(mode, engine_of(BOTH, CheckAnswer(llm=ScriptedLLM(reply))), QUESTION)[0])
    assert correction.unsupported == (FALSE,)
    assert "only the local check" in correction.warnings[-1]


def test_bad_options():
    with pytest.raises(ValueError, match="it should be"):
        CheckAnswer("warn")
    with pytest.raises(TypeError, match="check_answer="):
        engine_of(TRUE, "retry")
