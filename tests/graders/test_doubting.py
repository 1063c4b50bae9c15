import pytest

from llama_index_crag import CorrectivePostprocessor
from llama_index_crag.graders import CascadeGrader, LLMGrader
from tests.graders.test_cascade import Fixed
from tests.support.llms import ScriptedLLM
from tests.support.nodes import nodes
from tests.support.parts import BAD, QUESTION, WEAK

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


def test_an_llm_cannot_make_an_echo_correct(call):
    assert call(LLMGrader(ScriptedLLM("P1: 1")), "grade", QUESTION, nodes(QUESTION))[0].score == 0
