import pytest

from llama_index_crag import CorrectivePostprocessor
from llama_index_crag.graders import LLMGrader
from llama_index_crag.graders.base import Grade, Grader
from llama_index_crag.graders.cascade import CascadeGrader
from llama_index_crag.strips import Passage
from llama_index_crag.verdict import Thresholds
from tests.support.llms import ScriptedLLM
from tests.support.nodes import nodes
from tests.support.parts import BAD, QUESTION, WEAK

TWO = nodes("a", "b")


class Fixed(Grader):
    def __init__(self, *grades, **attributes):
        self.grades, self.seen, self.warm = grades, [], False
        vars(self).update(attributes)

    def grade(self, question, nodes):
        self.seen.append(len(nodes))
        if isinstance(self.grades[0], Exception):
            raise self.grades[0]
        return [grade if isinstance(grade, Grade) else Grade(grade) for grade in self.grades]

    def score_strips(self, question, passages):
        return [list(self.grades)]

    def warmup(self):
        self.warm = True


@pytest.mark.parametrize(
    ("scores", "own", "given", "asked"),
    [
        ((0.7, 0.5), None, None, False),
        ((0.29, 0.1), None, None, False),
        ((0.3, 0.1), None, None, True),
        ((0.8, 0.1), (0.6, 0.95), None, True),
        ((0.5, 0.1), (0.6, 0.95), None, False),
        ((0.8, 0.1), (0.6, 0.95), (0.1, 0.2), False),
        ((None, 0.1), None, None, True),
        ((None, 0.9), None, None, False),
        ((OSError("no model"),), None, None, True),
    ],
)
def test_the_second_grader_sees_only_unsure_sets(call, scores, own, given, asked):
    second = Fixed(1, 0)
    grades = call(CascadeGrader(Fixed(*scores, unsure=own), second, unsure=given), "grade", "q", TWO)
    assert second.seen == ([2] if asked else [])
    assert tuple(grade.score for grade in grades) == ((1, 0) if asked else scores)


def test_each_grade_keeps_its_own_scale(call):
    first, second = Fixed(0.5, 0.2, thresholds=Thresholds(0.9, 0.1)), Fixed(0.6, None, thresholds=Thresholds(0.5, 0.5))
    cascade = CascadeGrader(first, second)
    settled, standing = call(cascade, "grade", "q", TWO)
    assert (settled.score, settled.thresholds, settled.warning) == (0.6, second.thresholds, "")
    assert (standing.score, standing.thresholds or cascade.thresholds) == (0.2, first.thresholds)
    assert standing.warning


@pytest.mark.parametrize("second", [(OSError("down"),), (1,), (None, None)])
def test_the_first_grade_stands_flagged_when_the_second_fails(call, second):
    grades = call(CascadeGrader(Fixed(0.5, 0.1), Fixed(*second)), "grade", "q", TWO)
    assert [grade.score for grade in grades] == [0.5, 0.1]
    assert all("second grader failed" in grade.warning for grade in grades)


def test_two_failures_name_both_causes(call):
    grade, _ = call(CascadeGrader(Fixed(OSError("no model")), Fixed(OSError("down"))), "grade", "q", TWO)
    assert grade.score is None and "no model" in grade.reason and "down" in grade.reason


def test_an_overruled_answer_is_dropped(call):
    seen = Grade(0.5, answer=(0, 1), signals={"reader": 2})
    kept, dropped = call(CascadeGrader(Fixed(seen, seen), Fixed(0.9, 0.1)), "grade", "q", TWO)
    assert (kept.answer, dropped.answer, kept.signals) == ((0, 1), None, {"reader": 2})


@pytest.mark.parametrize(("middle", "expected"), [(0.5, 1), (0.62, 0.62)])
def test_a_nested_cascade_is_judged_on_the_scale_of_whoever_graded(call, middle, expected):
    inner = CascadeGrader(Fixed(0.8, 0), Fixed(middle, 0, thresholds=Thresholds(0.6, 0.4)), unsure=(0.55, 0.9))
    assert call(CascadeGrader(inner, Fixed(1, 0)), "grade", "q", TWO)[0].score == expected


def test_strips_go_to_the_first_grader_and_warmup_to_both():
    cascade = CascadeGrader(Fixed(0.25), Fixed(1))
    cascade.warmup()
    assert cascade.first.warm and cascade.second.warm
    assert cascade.score_strips("q", [Passage("a")]) == [[0.25]]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"second=.*instance of Grader"):
        CascadeGrader(Fixed(1), "gpt-4o")
    with pytest.raises(ValueError, match="low <= high"):
        CascadeGrader(Fixed(1), Fixed(1), unsure=(0.9, 0.1))


LAST = "P1: 0\nP2: 1"


@pytest.mark.parametrize(
    ("texts", "first", "reply", "doubted"),
    [
        ((WEAK, BAD), 0.1, LAST, True),
        ((WEAK, BAD), 0.4, LAST, False),
        ((WEAK, BAD), None, LAST, False),
        ((WEAK, "Sesame is in all our food."), 0.1, LAST, False),
        (("The dahl is made with tahini.", "Tahini is a paste of benne seeds."), 0.1, LAST, False),
        ((WEAK, BAD), 0.1, "P1: 0.5\nP2: 0.5\ntogether: P1, P2", False),
    ],
)
def test_an_unrelated_passage_that_the_llm_likes_is_marked_down(call, texts, first, reply, doubted):
    corrector = CorrectivePostprocessor(CascadeGrader(Fixed(0.5, first), LLMGrader(ScriptedLLM(reply))))
    correction = call(corrector, "correct", QUESTION, nodes(*texts))
    assert correction.grades[1].verdict == ("ambiguous" if doubted else "correct")
    assert ("marked down" in correction.grades[1].reason) == ("marked down" in str(correction.warnings)) == doubted


def test_a_mark_down_discards_nothing_even_without_an_ambiguous_band(call):
    llm = LLMGrader(ScriptedLLM(LAST), thresholds=Thresholds(0.5, 0.5))
    corrector = CorrectivePostprocessor(CascadeGrader(Fixed(0.5, 0.1), llm))
    correction = call(corrector, "correct", QUESTION, nodes(WEAK, BAD))
    assert correction.grades[1].verdict == "ambiguous" and "marked down" in correction.grades[1].reason
    assert BAD in [node.text for node in correction.nodes]
