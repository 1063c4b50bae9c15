import sqlite3
from contextlib import closing

import pytest

from llama_index_crag.graders import CascadeGrader, LexicalGrader, LLMGrader
from llama_index_crag.graders.calibrated import CalibratedGrader, Curve, Scoring
from llama_index_crag.tuning import Case, CasePassage, read_cases
from llama_index_crag.tuning.trials import default_keep, grade_cases
from llama_index_crag.verdict import Thresholds
from tests.support.llms import ScriptedLLM
from tests.support.parts import BAD, GOOD, QUESTION, WordGrader


def cases(*texts, question=QUESTION):
    return read_cases([{"question": question, "answerable": True, "passages": [{"text": t} for t in texts]}])


def test_the_grader_sees_what_the_loop_would_show_it():
    grader = WordGrader()
    rows = grade_cases(grader, cases(GOOD, " ", BAD, question=QUESTION.replace("dahl", "da\u200bhl")))
    assert [[grade.score for grade in row] for row in rows] == [[0.9, 0]]
    assert grader.calls == [(QUESTION, [GOOD, BAD])]


def test_only_sound_grades_of_the_same_version_are_reused(tmp_path):
    grader, both = WordGrader(), cases(GOOD) + cases("unreadable")
    assert grade_cases(grader, both, keep=tmp_path / "g") == grade_cases(grader, both, keep=tmp_path / "g")
    assert len(grader.calls) == 3
    grader.version = "2"
    grade_cases(grader, both, keep=tmp_path / "g")
    assert len(grader.calls) == 5


def test_a_users_code_is_not_kept_by_default_however_deep():
    assert default_keep(CascadeGrader(LexicalGrader(), LexicalGrader()))
    for own in (WordGrader(), LLMGrader(ScriptedLLM())):
        assert default_keep(own) is default_keep(CascadeGrader(LexicalGrader(), own)) is None


@pytest.mark.parametrize("damage", ["substr(value, 1, 40)", "replace(value, '\"version\": 1', '\"version\": 2')"])
def test_a_damaged_or_later_entry_is_not_reused(damage, tmp_path):
    grader = WordGrader()
    first = grade_cases(grader, cases(GOOD), keep=tmp_path / "g")
    with closing(sqlite3.connect(tmp_path / "g")) as db, db:
        db.execute(f"UPDATE crag_v1 SET value = {damage}")
    assert grade_cases(grader, cases(GOOD), keep=tmp_path / "g") == first
    assert len(grader.calls) == 2


def test_grades_are_not_reused_once_other_metadata_is_shown(tmp_path):
    grader = WordGrader()
    for shown in ((), (), ("year",)):
        passage = CasePassage(text=GOOD, metadata={"year": 2024}, shown_to_llm=shown)
        grade_cases(grader, [Case("1", QUESTION, True, (passage,))], keep=tmp_path / "g")
    assert len(grader.calls) == 2


def test_a_calibrated_grader_rescales_the_kept_grades_of_its_base(tmp_path):
    class Counting(LexicalGrader):
        runs = 0

        def grade(self, question, nodes):
            Counting.runs += 1
            return super().grade(question, nodes)

    cases = [Case("1", "Who bakes the fish pie?", True, (CasePassage("Pie", "Bake the pie."),))]
    base = Counting()
    calibrated = CalibratedGrader(base, Scoring(base.thresholds), Thresholds(0.9, 0.1), Curve(2, -1))
    plain = grade_cases(base, cases, keep=tmp_path / "kept")
    reused = grade_cases(calibrated, cases, keep=tmp_path / "kept")
    assert Counting.runs == 1 and calibrated.base is base
    assert reused == grade_cases(calibrated, cases) != plain
