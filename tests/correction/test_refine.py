import pytest
from llama_index.core.utils import get_tokenizer

from llama_index_crag import CorrectivePostprocessor
from llama_index_crag.strips import Refiner
from tests.support.nodes import nodes
from tests.support.parts import GOOD, QUESTION, WordGrader, texts


def test_a_grader_that_edits_its_nodes_does_not_edit_the_evidence(call):
    class Shouting(WordGrader):
        def grade(self, question, nodes):
            grades = super().grade(question, nodes)
            nodes[0].node.set_content("EDITED")
            return grades

    assert texts(call(CorrectivePostprocessor(Shouting()), "correct", QUESTION, nodes(GOOD))) == [GOOD]


def test_a_budget_caps_a_summary_request_too(call):
    corrector = CorrectivePostprocessor(WordGrader(), refiner=Refiner(max_tokens=20))
    [text] = texts(call(corrector, "correct", "Summarise this", nodes(f"{GOOD} " * 30)))
    assert text.startswith(GOOD)
    assert len(get_tokenizer()(text)) <= 20


def test_thresholds_of_the_wrong_type_are_named_before_any_query():
    grader = WordGrader()
    grader.thresholds = (0.8, 0.2)
    with pytest.raises(TypeError, match=r"WordGrader\.thresholds"):
        CorrectivePostprocessor(grader)
