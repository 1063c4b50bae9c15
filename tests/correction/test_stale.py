from datetime import datetime

import pytest

from llama_index_crag import CorrectivePostprocessor, CorrectiveQueryEngine, Freshness, Policy, Verdict, correction_of
from llama_index_crag.errors import SearchError
from tests.support.nodes import node
from tests.support.parts import BAD, GOOD, QUESTION, WEAK, BrokenGrader, FixedRetriever, FixedSource, WordGrader, texts
from tests.support.servers import FakeOpenAI

NEW = "The dahl has had no sesame since May."
REASON = "dated 2024-01-01, older than 90 days"


def june():
    return datetime(2024, 6, 1)


def old(text=GOOD):
    return node(text, date="2024-01-01")


def corrector(fallback=None, **options):
    return CorrectivePostprocessor(WordGrader(), fallback, freshness=Freshness(90, clock=june, **options))


def test_a_fresh_answer_needs_no_check_and_stale_text_stays_out(call):
    feed = FixedSource(NEW, name="feed")
    correction = call(corrector(source=feed), "correct", QUESTION, [old(), node(NEW, date="2024-05-20")])
    assert (correction.verdict, correction.stale, texts(correction)) == (Verdict.CORRECT, False, [NEW])
    assert [grade.stale for grade in correction.grades] == [REASON, ""]
    assert feed.queries == []


def test_a_stale_answer_is_checked_at_its_source_never_at_the_fallback(call):
    web, feed = FixedSource(GOOD), FixedSource(NEW, name="feed")
    correction = call(corrector(web, source=feed, undated="stale"), "correct", QUESTION, [old()])
    assert (correction.verdict, correction.final_verdict) == (Verdict.AMBIGUOUS, Verdict.CORRECT)
    assert (correction.stale, texts(correction), web.queries) == (True, [NEW], [])
    assert REASON in correction.explain()
    assert correction.to_dict()["grades"][0]["stale"] == REASON


def test_a_source_that_confirms_the_stale_text_word_for_word_is_no_duplicate(call):
    correction = call(corrector(source=FixedSource(GOOD, name="feed")), "correct", QUESTION, [old()])
    assert (correction.final_verdict, texts(correction)) == (Verdict.CORRECT, [GOOD])


@pytest.mark.parametrize("source", [lambda query: [node(NEW)], FixedRetriever([node(NEW)])])
def test_the_source_may_be_a_function_or_a_retriever(call, source):
    assert texts(call(corrector(source=source), "correct", QUESTION, [old()])) == [NEW]


FAILED_CHECKS = {
    "no source": None,
    "down": FixedSource(name="feed", error=SearchError("down")),
    "nothing": FixedSource(name="feed"),
    "irrelevant": FixedSource(BAD, name="feed"),
    "weak": FixedSource(WEAK, name="feed"),
    "old too": FixedRetriever([node(NEW, published_date="2023-01-01")]),
}


@pytest.mark.parametrize("check", FAILED_CHECKS)
def test_a_failed_check_refuses(call, check):
    web = FixedSource(NEW)
    correction = call(corrector(web, source=FAILED_CHECKS[check]), "correct", QUESTION, [old(), node(WEAK)])
    assert not correction.ungraded
    assert (correction.refused, correction.stale, texts(correction), web.queries) == (True, True, [], [])


@pytest.mark.slow
@pytest.mark.parametrize("check", FAILED_CHECKS)
def test_or_answers_with_the_date_shown(call, check):
    checked = corrector(source=FAILED_CHECKS[check], on_failure="answer")
    with FakeOpenAI("It does.") as server:
        engine = CorrectiveQueryEngine.from_args(FixedRetriever([old()]), corrector=checked, llm=server.llm())
        response = call(engine, "query", QUESTION)
    assert GOOD in server.prompts[0] and REASON in server.prompts[0]
    assert str(response).startswith("It does.") and REASON in str(response)
    assert correction_of(response).final_verdict == Verdict.AMBIGUOUS
    assert not correction_of(response).ungraded


@pytest.mark.parametrize("text", [BAD, WEAK])
def test_a_stale_node_that_does_not_answer_leaves_the_fallback_to_work(call, text):
    feed = FixedSource(NEW, name="feed")
    correction = call(corrector(FixedSource(GOOD), source=feed), "correct", QUESTION, [old(text)])
    assert (correction.stale, texts(correction), feed.queries) == (False, [GOOD], [])


def test_a_superseded_version_is_never_correct(call):
    nodes = [node(GOOD, title="Menu", version="1.9"), node(BAD, title="Menu", version="1.10")]
    checked = CorrectivePostprocessor(WordGrader(), freshness=Freshness(version_key="version"))
    correction = call(checked, "correct", QUESTION, nodes)
    assert (correction.verdict, correction.refused, correction.ungraded) == (Verdict.AMBIGUOUS, True, False)
    assert correction.grades[0].stale == "version 1.9, superseded by 1.10"


@pytest.mark.parametrize("versions", [(1, 2), (2, 1)])
def test_text_that_the_new_version_repeats_is_fresh(call, versions):
    checked = CorrectivePostprocessor(WordGrader(), freshness=Freshness(version_key="version"))
    correction = call(checked, "correct", QUESTION, [node(GOOD, title="Menu", version=v) for v in versions])
    assert (correction.verdict, texts(correction)) == (Verdict.CORRECT, [GOOD])


def test_an_unreadable_date_is_reported(call):
    correction = call(corrector(), "correct", QUESTION, [node(GOOD, date="last spring")])
    assert correction.verdict == Verdict.CORRECT
    assert any("'last spring'" in warning for warning in correction.warnings)


def test_a_batch_tells_stale_nodes_too(call):
    corrections = call(corrector(), "correct_many", [(QUESTION, [old()]), (QUESTION, [node(NEW)])])
    assert [(c.stale, c.refused) for c in corrections] == [(True, True), (False, False)]


def test_a_summary_of_stale_nodes_does_not_hide_their_age(call):
    correction = call(corrector(), "correct", "Summarise these documents", [old()])
    assert correction.grades[0].stale == REASON


def test_a_streamed_answer_shows_the_date_too():
    with FakeOpenAI("It does.") as server:
        options = {"corrector": corrector(on_failure="answer"), "llm": server.llm(), "streaming": True}
        response = CorrectiveQueryEngine.from_args(FixedRetriever([old()]), **options).query(QUESTION)
        answer = "".join(response.response_gen)
    assert answer.startswith("It does.") and REASON in answer
    assert not correction_of(response).ungraded


def test_a_trusted_retriever_score_does_not_make_a_stale_node_correct(call):
    checked = CorrectivePostprocessor(WordGrader(), freshness=Freshness(90), policy=Policy(trust_above=0.5))
    correction = call(checked, "correct", QUESTION, [node(GOOD, score=0.9, date="2001-01-01")])
    assert (correction.verdict, correction.refused, correction.ungraded) == (Verdict.AMBIGUOUS, True, False)


def test_a_broken_grader_lets_no_stale_text_through(call):
    checked = CorrectivePostprocessor(BrokenGrader(), freshness=Freshness(90, clock=june))
    assert texts(call(checked, "correct", QUESTION, [old(), node(NEW)])) == [NEW]
    assert call(checked, "correct", QUESTION, [old()]).refused
