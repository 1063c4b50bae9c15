"""The shipped local grader's Incorrect is only a suspicion, wherever a generator is there to settle it."""

import pytest
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.response_synthesizers.context_only import ContextOnly

from llama_index_crag import CorrectivePostprocessor, Policy, Thresholds, Verdict, correction_of
from llama_index_crag.graders import CachedGrader, CascadeGrader, LLMGrader, LocalGrader
from llama_index_crag.graders.calibrated import CalibratedGrader, Curve, Scoring
from tests.sources.indexes import query
from tests.support.llms import ScriptedLLM, script
from tests.support.nodes import node, nodes
from tests.support.parts import FixedRetriever, FixedSource, WordGrader, texts
from tests.support.responses import ask

pytestmark = pytest.mark.models

GRADER = LocalGrader()
QUESTION = "How long is the warranty on the kettle?"
ANSWER = "The kettle has a warranty of three years."
DOUBTFUL = "The kettle holds two litres."
"""Incorrect, but not plainly off topic."""
STRANGER = "Deliveries leave the depot each morning and reach most towns by noon."


class OwnGrader(LocalGrader): ...


@pytest.fixture
def ours(mode):
    def run(*given, reply="Three years.", question=QUESTION, grader=GRADER, engine=None, **options):
        retriever = FixedRetriever([node(each) if isinstance(each, str) else each for each in given])
        corrector = CorrectivePostprocessor(grader, **options)
        return query(mode, retriever, corrector, ScriptedLLM(reply), question, **engine or {})

    return run


@pytest.fixture
def stock(mode):
    def run(*given, grader=GRADER, **options):
        llm, steps = ScriptedLLM(), [CorrectivePostprocessor(grader, **options)]
        engine = RetrieverQueryEngine.from_args(FixedRetriever(nodes(*given)), llm, node_postprocessors=steps)
        return correction_of(ask(mode, engine, QUESTION)[0]), "".join(llm.prompts)

    return run


@pytest.mark.models
@pytest.mark.parametrize("grader", [GRADER, CachedGrader(GRADER)], ids=["alone", "cached"])
@pytest.mark.parametrize(
    ("reply", "outcome", "refuser"),
    [("Three years.", "answered_from_documents", None), ("[NONE: warranty]\nIt does not say.", "refused", "generator")],
)
def test_the_generator_settles_it_in_one_call(ours, grader, reply, outcome, refuser):
    seen = ours(DOUBTFUL, STRANGER, reply=reply, grader=grader)
    correction, [prompt] = seen.correction, seen.prompts
    assert (correction.verdict, correction.outcome, correction.refused_by) == (Verdict.INCORRECT, outcome, refuser)
    assert DOUBTFUL in prompt and STRANGER in prompt and "evidence_caution" not in prompt


def test_a_stock_engine_gets_the_nodes_marked_as_doubtful(stock):
    correction, prompt = stock(DOUBTFUL, STRANGER)
    assert (correction.final_verdict, correction.refused) == (Verdict.INCORRECT, False)
    assert DOUBTFUL in prompt and STRANGER in prompt and prompt.count("evidence_caution: the context is doubtful") == 1


def test_correct_still_refuses_even_after_the_same_corrector_served_an_engine(call):
    corrector, given = CorrectivePostprocessor(GRADER), nodes(DOUBTFUL, STRANGER)
    assert len(call(corrector, "postprocess_nodes", given, query_str=QUESTION)) == 2
    for correction in (
        call(corrector, "correct", QUESTION, given),
        *call(corrector, "correct_many", [(QUESTION, given)]),
    ):
        assert (correction.nodes, correction.refused_by) == ((), "grader")


CHOICES = {
    "own grader": {"grader": WordGrader()},
    "subclass": {"grader": OwnGrader()},
    "own thresholds": {"grader": LocalGrader(thresholds=Thresholds(0.8, 0.4))},
    "calibration": {"grader": CalibratedGrader(GRADER, Scoring(GRADER.thresholds), GRADER.thresholds, Curve())},
    "llm grader": {"grader": LLMGrader(ScriptedLLM(script("warranty")))},
    "strict": {"policy": Policy.strict()},
    "refuse": {"policy": Policy(incorrect="refuse")},
    "search then refuse": {"policy": Policy(incorrect="search_then_refuse")},
}


@pytest.mark.parametrize("choice", CHOICES)
def test_a_refusal_stays_free_where_the_user_chose_it(ours, stock, choice):
    seen = ours(DOUBTFUL, STRANGER, **CHOICES[choice])
    assert (seen.correction.refused, seen.prompts, seen.sources) == (True, [], [])
    correction, prompt = stock(DOUBTFUL, STRANGER, **CHOICES[choice])
    assert correction.refused and DOUBTFUL not in prompt


def test_a_refusal_is_free_when_nothing_was_retrieved(ours):
    seen = ours()
    assert (seen.correction.refused_by, seen.prompts) == ("grader", [])


def test_a_mode_without_a_generator_has_nobody_to_settle_it(ours):
    engine = {"response_synthesizer": ContextOnly(llm=ScriptedLLM())}
    assert ours(DOUBTFUL, engine=engine).correction.refused_by == "grader"


@pytest.mark.parametrize(
    ("reply", "is_kept"), [(script("warranty"), False), ("I would rather not say.", True), (OSError("down"), True)]
)
def test_a_grading_llm_must_agree_in_a_reply_that_can_be_read(ours, reply, is_kept):
    llm = ScriptedLLM(reply)
    seen = ours(DOUBTFUL, grader=CascadeGrader(GRADER, LLMGrader(llm)))
    assert llm.prompts and (seen.sources, len(seen.prompts)) == ([DOUBTFUL] * is_kept, is_kept)


def test_results_replace_no_node_however_far_off_topic(ours, stock):
    web = FixedSource(ANSWER)
    assert ours(DOUBTFUL, STRANGER, fallback=web).sources == [DOUBTFUL, STRANGER, ANSWER]
    assert texts(stock(DOUBTFUL, STRANGER, fallback=web)[0]) == [DOUBTFUL, STRANGER, ANSWER]


@pytest.mark.parametrize("web", [FixedSource(), FixedSource("Owls hunt at night."), FixedSource(error=OSError("down"))])
def test_a_search_that_finds_nothing_replaces_nothing(ours, web):
    assert ours(DOUBTFUL, STRANGER, fallback=web).sources == [DOUBTFUL, STRANGER]


@pytest.mark.parametrize(
    ("question", "text"),
    [
        ("Which courier was late most often?", "[('Brisk', 14)]"),
        ("What did the Hull depot turn over in spring?", "48210.75"),
        ("hw lnog is teh warenty", ANSWER),
        ("My uncle died last night, what can I do?", "Compassionate leave is five paid days for a close relative."),
        ("Write three flash cards to help me revise", STRANGER),
    ],
)
def test_odd_questions_and_bare_values_reach_the_generator(ours, question, text):
    assert text in ours(text, question=question).prompts[0]


@pytest.mark.parametrize("beside", [[], [STRANGER], [ANSWER]], ids=["alone", "incorrect", "correct"])
@pytest.mark.parametrize("grader", [GRADER, WordGrader(warranty=0.9)], ids=["local", "own"])
def test_a_node_of_metadata_alone_is_never_dropped_unread(ours, grader, beside):
    row = node("", item="kettle", warranty_months=36)
    assert "warranty_months: 36" in "".join(ours(*beside, row, grader=grader).prompts)
    correction = CorrectivePostprocessor(grader).correct(QUESTION, [*nodes(*beside), row])
    assert row.node_id in [kept.node_id for kept in correction.nodes]


def test_a_node_with_nothing_for_the_generator_is_blank(ours):
    row = node("", secret="x")
    row.node.excluded_llm_metadata_keys = ["secret"]
    assert ours(row).prompts == []


def test_results_that_cannot_be_graded_are_passed_on(ours):
    german = "Die Garantie für den Wasserkocher ist nicht übertragbar und wird vom Händler mit der Rechnung bestätigt."
    seen = ours(STRANGER, fallback=FixedSource(german))
    assert seen.sources == [STRANGER, german] and [hop.outcome for hop in seen.correction.hops] == ["ungraded"]
    assert ours(STRANGER, fallback=FixedSource(german), policy=Policy(ungraded="refuse")).sources == [STRANGER]
