import pytest

from llama_index_crag.graders import LexicalGrader
from llama_index_crag.graders.base import Grade, Grader, ask_grader
from tests.support.llms import run
from tests.support.nodes import nodes


class Doing(Grader):
    def __init__(self, work):
        self.work = work

    def grade(self, question, nodes):
        return self.work(nodes)


def ask(call, work):
    return run(call.mode, lambda calls: ask_grader(calls, Doing(work), "q", nodes("a", "b")))


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda given: 1 / 0, "ZeroDivisionError"),
        (lambda given: None, "TypeError"),
        (lambda given: [Grade(1)], "one Grade for each of the 2 nodes"),
        (lambda given: [0.9, 0.1], "one Grade for each of the 2 nodes"),
    ],
)
def test_a_faulty_grader_could_not_grade(call, work, cause):
    assert [(grade.score, cause in grade.reason) for grade in ask(call, work)] == [(None, True)] * 2


def test_a_grader_may_use_up_its_list(call):
    assert ask(call, lambda given: [Grade(1, given.pop(0).text) for _ in range(2)]) == [Grade(1, "a"), Grade(1, "b")]


def test_a_built_in_grader_keeps_its_version_when_its_file_moves(monkeypatch):
    before = LexicalGrader().version
    monkeypatch.setattr(LexicalGrader, "__module__", "llama_index_crag.elsewhere")
    assert LexicalGrader().version == before


def test_a_users_grader_of_the_same_name_has_its_own_version():
    own = type("LexicalGrader", (LexicalGrader,), {"__module__": __name__})
    assert own().version != LexicalGrader().version
