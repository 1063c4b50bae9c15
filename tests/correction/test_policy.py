import pytest

from llama_index_crag import CorrectivePostprocessor, Policy, Thresholds, correction_of
from llama_index_crag.graders import Grade
from tests.graders.test_cascade import Fixed
from tests.support.nodes import node, nodes
from tests.support.parts import BAD, GOOD, QUESTION, FixedSource, WordGrader, texts


@pytest.mark.parametrize(
    ("grades", "verdict", "confidence"),
    [
        ((0.9, 0, 0, 0), "incorrect", 0.225),
        ((0.9, 0.3), "ambiguous", 0.6),
        ((0.7, 0.7, 0.7), "correct", 0.7),
        ((0.9, Grade(0.2, thresholds=Thresholds(0.2, 0.1))), "correct", 0.8),
        ((1, 1, 1, None), "correct", 0.75),
        ((0, 0, None), "ambiguous", 0.5),
    ],
)
def test_the_mean_can_decide(call, grades, verdict, confidence):
    corrector = CorrectivePostprocessor(Fixed(*grades), policy=Policy(combine="mean"))
    correction = call(corrector, "correct", QUESTION, nodes(*[GOOD] * len(grades)))
    assert (correction.verdict, correction.confidence) == (verdict, pytest.approx(confidence))
    assert correction.ungraded or "mean score" in correction.explain()


def test_a_trusted_retrieval_is_not_graded(call):
    grader = WordGrader()
    corrector = CorrectivePostprocessor(grader, policy=Policy(trust_above=0.8))
    correction = call(corrector, "correct", QUESTION, [node(BAD, score=0.81), node(GOOD)])
    assert (grader.calls, correction.verdict, texts(correction)) == ([], "correct", [BAD, GOOD])
    assert correction_of(correction.nodes).trusted_above == 0.8
    assert "retriever score is above 0.8" in correction.explain() and "could not" not in correction.explain()


def test_lower_scores_and_fallback_results_are_graded(call):
    class Confident(FixedSource):
        def search(self, query):
            return [node("The depot opens at six.", score=1.0)]

    corrector = CorrectivePostprocessor(WordGrader(), Confident(), policy=Policy(trust_above=0.8))
    correction = call(corrector, "correct", QUESTION, [node(BAD, score=0.8)])
    assert correction.refused and correction.trusted_above is None and correction.hops[0].outcome == "irrelevant"


@pytest.mark.parametrize("bad", [{"combine": "max"}, *({"trust_above": v} for v in ("0.9", True, float("nan")))])
def test_bad_options_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Policy(**bad)
