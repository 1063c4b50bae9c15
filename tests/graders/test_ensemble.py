from threading import Barrier

import pytest

from llama_index_crag.graders import EnsembleGrader, Thresholds
from tests.graders.test_cascade import Fixed
from tests.support.nodes import nodes


@pytest.mark.parametrize(
    ("scores", "quorum", "verdict"),
    [
        ((0.7, 0.7, 0), None, "correct"),
        ((0.29, 0.29, 1), None, "incorrect"),
        ((1, 1, 0.69), 3, "ambiguous"),
        ((1, 0), None, "ambiguous"),
        ((1, 0), 1, "ambiguous"),
        ((1, 1, OSError("down")), None, "correct"),
        ((1, 0, None), None, "ambiguous"),
        ((0, None), None, None),
    ],
)
def test_a_verdict_needs_a_quorum(call, scores, quorum, verdict):
    ensemble = EnsembleGrader([Fixed(score) for score in scores], quorum)
    [grade] = call(ensemble, "grade", "q", nodes("a"))
    assert (None if grade.score is None else ensemble.thresholds.verdict(grade.score)) == verdict
    assert ("abstained" in grade.warning + grade.reason) == (not isinstance(scores[-1], int | float))


def test_members_vote_at_once_each_on_its_own_scale(call):
    together = Barrier(2, timeout=5)

    class Meeting(Fixed):
        def grade(self, question, nodes):
            together.wait()
            return super().grade(question, nodes)

    ensemble = EnsembleGrader([Meeting(0.2, thresholds=Thresholds(0.2, 0.1)), Meeting(0.9)])
    assert call(ensemble, "grade", "q", nodes("a"))[0].score == pytest.approx(0.8)


@pytest.mark.parametrize(("quorum", "message"), [(0, "from 1 to 2"), (3, "from 1 to 2"), (0.5, "quorum.*integer")])
def test_an_impossible_quorum_is_refused(quorum, message):
    with pytest.raises(ValueError, match=message):
        EnsembleGrader([Fixed(1), Fixed(1)], quorum)
