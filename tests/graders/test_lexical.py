import pytest

from llama_index_crag.graders import LexicalGrader
from tests.support.nodes import node, nodes
from tests.support.parts import BAD, GOOD, QUESTION


@pytest.mark.parametrize(
    ("question", "text", "verdict"),
    [
        (QUESTION, f"{BAD} {GOOD} {BAD}", "correct"),
        (QUESTION, "The dahl contains sesame.", "correct"),
        (QUESTION, BAD, "incorrect"),
        (QUESTION, QUESTION, "incorrect"),
        (QUESTION, "dahl sesame contain " * 4, "incorrect"),
        (QUESTION, f"{QUESTION} No.", "ambiguous"),
        (
            "Tell me about the vans",
            "Since spring our vans have run on wind power bought from a farm nearby.",
            "correct",
        ),
    ],
)
def test_shared_words_decide(call, question, text, verdict):
    [grade] = call(LexicalGrader(), "grade", question, nodes(text))
    assert LexicalGrader.thresholds.verdict(grade.score) == verdict


def test_the_score_is_jaccard_with_the_title_counted():
    grades = LexicalGrader().grade(QUESTION, [node(GOOD), node("It contains sesame oil.", title="Lentil dahl")])
    assert [grade.score for grade in grades] == [3 / 4, 3 / 4]


def test_a_question_without_words_cannot_be_graded():
    assert LexicalGrader().grade("Who is he?", nodes(GOOD))[0].score is None
