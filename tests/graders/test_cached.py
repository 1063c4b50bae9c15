from pathlib import Path

import pytest
from llama_index.llms.openai import OpenAI

from llama_index_crag.graders import (
    CachedGrader,
    CascadeGrader,
    EnsembleGrader,
    Grade,
    Grader,
    LexicalGrader,
    LLMGrader,
    LocalGrader,
    Thresholds,
)
from llama_index_crag.graders.cached import read_cached_grades
from llama_index_crag.runtime.scope import Spending, counting, tenant
from llama_index_crag.stores import MemoryStore, SQLiteStore
from tests.support.clocks import Clock
from tests.support.nodes import node, nodes

FULL = Grade(
    0.8, "why", picks=((0, 3),), strip_scores=(0.5,), answer=(1, 2), thresholds=Thresholds(0.6, 0.2), signals={"a": 1.0}
)


class Fixed(Grader):
    def __init__(self, given=FULL):
        self.given, self.asked = given, 0

    def grade(self, question, nodes):
        self.asked += 1
        return [self.given] * len(nodes)


def test_a_hit_keeps_every_field(call, tmp_path):
    inner = Fixed()
    with counting() as ledger:
        for _ in range(2):
            assert call(CachedGrader(inner, SQLiteStore(tmp_path / "s.db")), "grade", "q", nodes("a")) == [FULL]
    assert (inner.asked, ledger.total) == (1, Spending(grade_cache_hits=1))


def test_whatever_may_change_a_grade_misses(call):
    inner, clock = Fixed(), Clock()
    grader = CachedGrader(inner, MemoryStore(clock=clock), ttl=60)
    cases = [("q", nodes("a")), ("r", nodes("a")), ("q", nodes("a", "b")), ("q", [node("a", year=1999)])]
    call(grader, "grade", *cases[0])
    assert call(grader, "grade_many", cases) == [[FULL], [FULL], [FULL, FULL], [FULL]]
    call(grader, "grade", *cases[3])
    assert inner.asked == 4
    with tenant("other"):
        call(grader, "grade", *cases[0])
    clock.now += 60
    call(grader, "grade", *cases[0])
    inner.version = "2"
    call(grader, "grade", *cases[0])
    assert inner.asked == 7


@pytest.mark.parametrize(("grade", "down"), [(Grade(None), False), (Grade(1, warning="!"), False), (FULL, True)])
def test_failures_are_not_kept_and_a_down_store_is_bypassed(call, tmp_path, grade, down):
    grader = CachedGrader(Fixed(grade), SQLiteStore(tmp_path) if down else None)
    assert [call(grader, "grade", "q", nodes("a")) for _ in range(2)] == [[grade]] * 2
    assert grader.grader.asked == 2


@pytest.mark.models
def test_versions_follow_settings_and_not_keys():
    def versions(key):
        llm, other = (OpenAI(model, api_key=key) for model in ("gpt-4o", "gpt-4o-mini"))
        graders = [LLMGrader(llm), LLMGrader(other), LLMGrader(llm, prompt="Be strict."), LexicalGrader()]
        graders += [LexicalGrader(thresholds=Thresholds(0.5, 0.1)), LocalGrader(), LocalGrader(judge=None)]
        graders += [CascadeGrader(graders[3], g) for g in graders[:2]]
        graders += [EnsembleGrader(graders[:3], quorum) for quorum in (2, 3)]
        return [grader.version for grader in graders]

    assert versions("one") == versions("two")
    assert len(set(versions("one"))) == 11


def test_an_entry_of_version_1_is_read():
    sample = (Path(__file__).parents[1] / "samples" / "grades-entry-1.json").read_text()
    assert read_cached_grades(sample) == [FULL]
    assert read_cached_grades(sample[:40]) is read_cached_grades(sample.replace('"version": 1', '"version": 2')) is None
