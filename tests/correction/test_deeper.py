"""When the engine looks deeper, and what it adds. `tests/sources/test_own_index.py` has where it looks."""

from datetime import UTC, datetime, timedelta

import pytest
from llama_index.core.postprocessor.types import BaseNodePostprocessor

from llama_index_crag import CorrectivePostprocessor, CorrectiveQueryEngine, Freshness, Policy, Refiner, Verdict
from llama_index_crag.strips.refiner import count_tokens
from tests.sources.indexes import (
    ANSWER,
    GAP_QUERY,
    QUESTION,
    chunk,
    corpus,
    honest,
    index_of,
    link,
    query,
    retriever_of,
)
from tests.support.llms import ScriptedLLM
from tests.support.parts import BAD, GOOD, WEAK, FixedSource, WordGrader

NEAR_MISS = "Our dahl is mild."
TODAY = datetime(2026, 3, 2, tzinfo=UTC)


@pytest.fixture
def ask(mode):
    def run(chunks, grader=None, llm=None, engine=None, question=QUESTION, **options):
        corrector = CorrectivePostprocessor(grader or WordGrader(), **options)
        return query(mode, retriever_of(index_of(chunks)), corrector, llm, question, **engine or {})

    return run


def prose(number, paragraphs):
    return "\n\n".join(
        f"On day {day}, cook {number} made a dahl with sesame for the staff." for day in range(paragraphs)
    )


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("first", "verdict"), [(WEAK, Verdict.AMBIGUOUS), (BAD, Verdict.INCORRECT)])
def test_a_correct_candidate_is_added_and_spares_the_fallback(ask, first, verdict, streaming):
    web = FixedSource(GOOD)
    seen = ask(corpus(first=first), fallback=web, engine={"streaming": streaming})
    correction = seen.correction
    assert (seen.text, len(seen.prompts), web.queries) == ("Sesame.", 1, [])
    assert (correction.verdict, correction.final_verdict, correction.hops) == (verdict, Verdict.CORRECT, ())
    [look] = correction.looks
    assert (look.source, look.outcome, look.after_refusal) == ("index", "found", False)
    assert [grade.kept for grade in look.grades if grade.kept] == [len(ANSWER)]
    assert correction.nodes[-1].metadata["crag"]["origin"] == "local" and "index" in correction.explain()


def test_an_ambiguous_candidate_does_not_spare_the_fallback(ask):
    seen = ask(corpus(answer=NEAR_MISS), fallback=FixedSource(GOOD))
    assert (seen.sources[-2:], seen.correction.outcome) == ([NEAR_MISS, GOOD], "answered_from_fallback")


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("kind", ["NONE", "PARTIAL"])
def test_a_gap_after_a_correct_verdict_is_filled_from_the_index_before_the_fallback(ask, kind, streaming):
    web, grader = FixedSource(GOOD), WordGrader(sesame=0.9, dahl=0.9)
    llm = ScriptedLLM(lambda prompt: honest(prompt).replace("NONE", kind))
    seen = ask(corpus("gap query"), grader, llm, {"streaming": streaming}, fallback=web)
    assert (seen.text, len(seen.prompts), web.queries) == ("Sesame.", 2, [])
    assert (seen.sources[0], seen.sources[-1]) == (WEAK, ANSWER)
    assert [(look.query, look.after_refusal) for look in seen.correction.looks] == [(GAP_QUERY, True)]
    assert [question for question, _ in grader.calls] == [QUESTION, GAP_QUERY]


@pytest.mark.parametrize(("score", "calls"), [(0.4, 1), (0.6, 2), (0.9, 2)])
def test_only_a_promising_candidate_is_worth_a_second_call_and_none_a_third(ask, score, calls):
    llm = ScriptedLLM(f"[NONE: {GAP_QUERY}]\nNo idea.")
    seen = ask(corpus("gap query"), WordGrader(sesame=score, dahl=0.5), llm)
    assert (seen.text, len(seen.prompts), seen.correction.refused_by) == ("No idea.", calls, "generator")


def test_the_gap_query_is_not_sent_to_a_fallback(ask):
    web = FixedSource(GOOD)
    seen = ask(corpus("none"), WordGrader(sesame=0.9, dahl=0.9), fallback=web)
    assert seen.text == "Sesame." and len(web.queries) == 1 and GAP_QUERY not in web.queries[0]


def test_a_correct_retrieval_that_answers_looks_nowhere(ask):
    grader = WordGrader()
    seen = ask(corpus(first=GOOD), grader)
    assert (seen.correction.looks, len(grader.calls)) == ((), 1) and ANSWER not in seen.sources


@pytest.mark.parametrize("first", [WEAK, BAD])
@pytest.mark.parametrize(
    "options",
    [
        {"engine": {"look_deeper": False}},
        {"shadow": True},
        {"policy": Policy(ambiguous="refuse", incorrect="refuse")},
        {"policy": Policy(ambiguous="clarify", incorrect="clarify")},
    ],
    ids=["turned off", "shadow", "refuse", "clarify"],
)
def test_some_settings_look_nowhere(ask, options, first):
    grader = WordGrader()
    seen = ask(corpus(first=first), grader, **options)
    assert (seen.correction.looks, len(grader.calls)) == ((), 1) and "sesame" not in str(seen.prompts)


def test_without_search_on_refusal_a_gap_leads_to_no_look(ask):
    seen = ask(corpus("gap query"), policy=Policy(search_on_refusal=False))
    assert ([look.after_refusal for look in seen.correction.looks], len(seen.prompts)) == ([False], 1)


@pytest.mark.parametrize(("candidate", "text"), [(ANSWER, "Sesame."), (NEAR_MISS, None), ("It is unreadable.", None)])
def test_a_strict_policy_takes_only_correct_candidates(ask, candidate, text):
    seen = ask([*corpus(answer=candidate), chunk("That dahl is hot.", 0.593)], policy=Policy.strict())
    assert (candidate in seen.sources, len(seen.prompts)) == (bool(text), bool(text))
    assert "That dahl is hot." not in seen.sources and seen.correction.refused is not bool(text)


@pytest.mark.parametrize(("date", "is_added"), [("2001-01-01", False), ("2026-01-01", True)])
def test_a_stale_candidate_is_not_added(ask, date, is_added):
    seen = ask(corpus(date=date), freshness=Freshness(max_age=timedelta(days=365), clock=lambda: TODAY))
    assert (ANSWER in str(seen.prompts)) is is_added


def test_a_copy_of_a_retrieved_text_is_not_added(ask):
    copy = chunk(WEAK.upper().replace("DAHL", "dahl"), 0.595)
    assert copy.text not in ask([*corpus("none"), copy]).sources


@pytest.mark.slow
@pytest.mark.parametrize("paragraphs", [10, 300])
@pytest.mark.parametrize(("place", "budget"), [((0.595, 0), 400), ((0, 0.9), 800)], ids=["verdict", "gap"])
def test_a_look_adds_no_more_than_its_budget(ask, place, budget, paragraphs):
    seen = ask([*corpus("none"), *(chunk(prose(number, paragraphs), *place) for number in range(6))])
    assert budget / 4 < sum(count_tokens(text) for text in seen.sources if "sesame" in text) <= budget


def test_neighbours_do_not_use_up_the_budget_before_a_correct_candidate(ask):
    def table(name):
        return "\n".join(["| Allergen | Day |", "|---|---|", *(f"| {name} | {n} |" for n in range(45))])

    first, *others = corpus(answer=table("sesame"))
    neighbours = link(first, chunk(table("dahl"), 0.597))
    assert ask([*neighbours, *others], llm=ScriptedLLM("Noted.")).correction.final_verdict is Verdict.CORRECT


def test_a_table_that_is_larger_than_the_budget_gives_its_best_row_and_its_header(ask):
    rows = [f"| AB-{n} | {'sesame' if n == 250 else 'none'} |" for n in range(300)]
    table = "\n".join(["| Part | Holds |", "|---|---|", *rows]).replace("AB-250", "XK-4471")
    added = ask(corpus(answer=table)).sources[-1]
    assert "| Part | Holds |" in added and "| XK-4471 | sesame |" in added and count_tokens(added) <= 400


@pytest.mark.parametrize(("window", "is_added"), [(1100, False), (1300, True)])
def test_a_look_never_outgrows_a_small_context_window(ask, window, is_added):
    llm = ScriptedLLM("Noted.", context_window=window)
    seen = ask([*corpus("none"), *(chunk(prose(number, 40), 0.595) for number in range(6))], llm=llm)
    [prompt] = seen.prompts
    assert ("sesame" in prompt) is is_added and count_tokens(prompt) <= window - 800


def test_a_token_cap_covers_what_a_look_adds(ask):
    seen = ask(corpus(answer=prose(1, 20)), refiner=Refiner(max_tokens=60))
    assert seen.text == "Sesame." and sum(map(count_tokens, seen.sources)) <= 60


@pytest.mark.parametrize("broken", ["store", "postprocessor"])
def test_a_failure_in_a_look_costs_only_a_warning(mode, monkeypatch, broken):
    index, calls = index_of(corpus()), []

    def once(result):
        if calls:
            raise ConnectionError("down")
        calls.append(result)
        return result

    class Failing(BaseNodePostprocessor):
        def _postprocess_nodes(self, nodes, query_bundle=None):
            return once(nodes)

    if broken == "store":
        original = type(index.vector_store).query
        monkeypatch.setattr(type(index.vector_store), "query", lambda *given, **more: once(original(*given, **more)))
    steps = [Failing()] * (broken == "postprocessor")
    seen = query(mode, retriever_of(index), llm=ScriptedLLM("Rice."), node_postprocessors=steps)
    assert (seen.text, seen.sources[0]) == ("Rice.", WEAK) and ANSWER not in seen.sources
    assert seen.correction.warnings == ("Could not look deeper: ConnectionError: down",)
    assert [look.outcome for look in seen.correction.looks] == ["failed"]


@pytest.mark.models
@pytest.mark.parametrize("route", ["further down", "gap query"])
def test_text_that_the_local_models_cannot_read_is_added_ungraded(mode, route):
    first = "Das Linsengericht wird mit Reis serviert und ist für die ganze Familie geeignet."
    answer = "In der Soße ist auch ein wenig Öl aus sesame, das wir von einem Händler beziehen."
    others = [chunk(f"Der Wagen {n} fährt mit Strom und ist nicht sehr laut.", 0.6 - n / 100, 0.1) for n in range(12)]
    chunks = corpus(route, first, answer)
    question = "Welches Allergen ist in dem Gericht enthalten, und wie viel ist es?"
    seen = query(
        mode, retriever_of(index_of([chunks[0], chunks[-1], *others])), CorrectivePostprocessor(), None, question
    )
    assert seen.correction.ungraded and seen.text == "Sesame." and answer in seen.sources


def test_retrieve_gives_what_a_look_added(call):
    corrector = CorrectivePostprocessor(WordGrader())
    engine = CorrectiveQueryEngine.from_index(index_of(corpus()), corrector, llm=ScriptedLLM())
    assert call(engine, "retrieve", QUESTION)[-1].text == ANSWER
    assert ANSWER in str(call(engine.with_retriever(retriever_of(index_of(corpus()))), "retrieve", QUESTION))


def test_a_look_takes_the_place_of_a_retry_without_an_llm():
    def sources(**options):
        engine = CorrectiveQueryEngine.from_index(index_of(corpus()), fallback="retry", llm=ScriptedLLM(), **options)
        return [source.name for source in engine.corrector.parts.sources]

    assert (sources(), sources(look_deeper=False), sources(grader_llm=ScriptedLLM())) == ([], ["retry"], ["retry"])


def test_what_the_first_look_added_stays_for_the_second_answer(ask):
    seen = ask([*corpus("gap query"), chunk(NEAR_MISS, 0.595)])
    assert [(NEAR_MISS in prompt, ANSWER in prompt) for prompt in seen.prompts] == [(True, False), (True, True)]


@pytest.mark.parametrize(("response_mode", "added"), [("compact", 3), ("refine", 1), ("accumulate", 1)])
def test_a_look_adds_one_node_where_each_costs_a_call(ask, response_mode, added):
    more = [chunk(f"Soup {number} has sesame.", 0.598) for number in range(2)]
    seen = ask([*corpus(), *more], llm=ScriptedLLM("Sesame."), engine={"response_mode": response_mode})
    assert sum(grade.kept > 0 for grade in seen.correction.looks[0].grades) == added
