import copy
import pickle

import pytest
from llama_index.core.postprocessor import LLMRerank
from llama_index.core.postprocessor.types import BaseNodePostprocessor

from llama_index_crag.graders import RerankerGrader
from llama_index_crag.tuning import calibrate, load_calibration
from tests.support.llms import ScriptedLLM
from tests.support.nodes import node, nodes
from tests.support.parts import BAD, GOOD, QUESTION, WEAK


class Rerank(BaseNodePostprocessor):
    """Like the stock rerankers, it writes to its nodes, sorts them and cuts them."""

    good: float = 0.9
    bad: float = 0.1
    top_n: int = 1
    limit: int = 99
    api_key: str = ""

    def _postprocess_nodes(self, nodes, query_bundle=None):
        if self.api_key:
            raise PermissionError(f"{self.api_key} was refused")
        for one in nodes:
            one.metadata["retrieval_score"] = one.score
            one.score = self.good if "sesame" in one.text else self.bad
        return sorted(nodes, key=lambda one: -one.score)[: min(self.top_n, self.limit)]


class Reverse(BaseNodePostprocessor):
    def _postprocess_nodes(self, nodes, query_bundle=None):
        return nodes[::-1]


@pytest.mark.parametrize(
    ("reranker", "scale", "expected"),
    [
        (Rerank(), "auto", [0.1, 0.9]),
        (Rerank(limit=1), "auto", [0.1, 0.9]),
        (Rerank(good=2, bad=-2), "auto", [0.3, 0.7]),
        (Rerank(good=8, bad=2), (0, 10), [0.2, 0.8]),
        (Rerank(good=8, bad=2), "auto", [None, None]),
        (Rerank(good=8), (0, 1), [0.1, None]),
        (Rerank(good=float("nan")), "auto", [0.1, None]),
        (Reverse(), "auto", [None, None]),
    ],
)
def test_every_node_gets_its_own_score_and_nothing_changes(call, reranker, scale, expected):
    given = [node(BAD, "same", 0.5), node(GOOD, "same", 0.5)]
    before = copy.deepcopy(given), reranker.to_dict()
    grades = call(RerankerGrader(reranker, scale), "grade", QUESTION, given)
    assert [grade.score for grade in grades] == pytest.approx(expected)
    assert all("reranker" in grade.reason for grade in grades)
    assert (given, reranker.to_dict()) == before


def test_positive_logits_are_recognised_and_remembered(call):
    grader = RerankerGrader(Rerank(good=2, bad=-0.5))
    assert call(grader, "grade", QUESTION, nodes(GOOD))[0].score == pytest.approx(0.7)
    assert 0.3 < call(grader, "grade", QUESTION, nodes(BAD))[0].score < 0.5


def test_grading_logits_leaves_the_version_alone_so_a_calibration_loads_again(tmp_path):
    grader = RerankerGrader(Rerank(good=3, bad=-3))
    version = grader.version
    cases = [
        {"question": f"{QUESTION} {n}", "answerable": n % 2 == 0, "passages": [{"text": (GOOD, BAD)[n % 2]}]}
        for n in range(120)
    ]
    calibration = calibrate(cases, grader=grader, max_false_correct=0.25)
    calibration.save(tmp_path / "calibration.json")
    assert (grader.version, grader.scale) == (version, "auto")
    loaded = load_calibration(tmp_path / "calibration.json", RerankerGrader(Rerank(good=3, bad=-3)))
    grades = loaded.grader.grade(QUESTION, nodes(GOOD, BAD))
    assert grades == calibration.grader.grade(QUESTION, nodes(GOOD, BAD))
    assert [loaded.thresholds.verdict(grade.score) for grade in grades] == ["correct", "incorrect"]


def test_an_llm_reranker_marks_out_of_ten_and_omits_the_irrelevant(call):
    llm = ScriptedLLM("Doc: 3, Relevance: 10\nDoc: 1, Relevance: 1")
    grades = call(RerankerGrader(LLMRerank(llm=llm, top_n=1)), "grade", QUESTION, nodes(WEAK, BAD, GOOD))
    assert [grade.score for grade in grades] == [0, 0, 1] and len(llm.prompts) == 1


def test_repeating_the_question_earns_nothing(call):
    grades = call(RerankerGrader(Rerank()), "grade", QUESTION, nodes(QUESTION, f"{QUESTION} {BAD}"))
    assert [grade.score for grade in grades] == [0, 0.1]


def test_the_key_stays_out_of_reasons_reprs_and_pickles(call):
    grader = RerankerGrader(Rerank(api_key="hunter22"))
    [grade] = call(copy.deepcopy(grader), "grade", QUESTION, nodes(GOOD))
    assert "was refused" in grade.reason and "hunter22" not in grade.reason + repr(grader)
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(grader)
    assert pickle.loads(pickle.dumps(RerankerGrader(Rerank()))).grade(QUESTION, nodes(GOOD))[0].score == 0.9
