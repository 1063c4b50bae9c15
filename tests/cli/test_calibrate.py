import io
import json
import shutil
from pathlib import Path

import pytest

from tests.support.report_logs import record, write_log
from tests.support.servers import FakeOpenAI

QUESTION = "How long can the lentil dahl be frozen for?"


@pytest.fixture
def cases(tmp_path, monkeypatch):
    monkeypatch.setattr("llama_index_crag.tuning.trials.cache_dir", lambda: tmp_path)
    rows = [
        {"question": f"How long can {dish} be frozen for?", "answerable": yes, "passages": [{"text": text}]}
        for dish in ("soup", "stew", "curry", "bread", "chilli", "lasagne")
        for yes, text in ((True, f"Our {dish} can be frozen for two months."), (False, "We deliver on Mondays."))
    ]
    path = tmp_path / "cases.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.models
def test_a_calibration_is_saved_and_used_by_ask(crag, cases, tmp_path):
    out, page = tmp_path / "c.json", tmp_path / "c.html"
    run = crag("calibrate", cases, "--max-false-correct", "0.5", "--out", out, "--out-html", page, "--json")
    assert run.status == 0, run.err
    assert run.json["identity"]["models"] == [
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "sentence-transformers/all-MiniLM-L6-v2",
        "google/flan-t5-base",
    ]
    assert "<svg" in page.read_text(encoding="utf-8")
    asked = crag("ask", "meals", QUESTION, "--calibration", out, "--json")
    assert asked.json["correction"]["thresholds"] == run.json["thresholds"]
    with FakeOpenAI("Three months.") as server:
        written = crag("ask", "meals", QUESTION, "--calibration", out, "--json", "--api-base", server.url)
    assert written.json["model"]
    assert written.json["correction"]["thresholds"] == run.json["thresholds"]
    other = crag("ask", "meals", QUESTION, "--calibration", out, "--grader", "lexical")
    assert other.status == 1
    assert "do not hold for LexicalGrader" in other.err


@pytest.mark.models
def test_a_calibration_records_where_its_cases_were(crag, tmp_path, monkeypatch):
    monkeypatch.setattr("llama_index_crag.tuning.trials.cache_dir", lambda: tmp_path)
    options = ("--folder", "meals", "--grader", "lexical", "--out", tmp_path / "c.json", "--json")
    origin = crag("calibrate", "meal-cases.csv", *options).json["cases"]
    assert (Path(origin["file"]), Path(origin["folder"])) == (Path.cwd() / "meal-cases.csv", Path.cwd() / "meals")


@pytest.mark.models
def test_a_chat_says_once_that_its_calibration_has_lapsed(crag, tmp_path, monkeypatch):
    lapsed = shutil.copy(Path(__file__).parents[1] / "samples/2026-12/calibration-small.json", tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{QUESTION}\n" * 2))
    run = crag("chat", "meals", "--calibration", lapsed)
    assert (run.status, run.out.count("Verdict:"), run.err.count("no longer hold")) == (0, 2, 1)
    assert "crag calibrate CASES --grader light" in run.err


def test_another_file_is_never_overwritten(crag, cases):
    before = cases.read_text()
    for option in ("--out", "--out-html"):
        assert crag("calibrate", cases, option, cases).status == 1
    assert cases.read_text() == before


@pytest.mark.slow
def test_too_few_cases_save_nothing(crag, cases, tmp_path):
    run = crag("calibrate", cases, "--max-discarded", "0.1", "--grader", "lexical", "--out", tmp_path / "c.json")
    assert run.status == 1
    assert "at least 29 answerable" in run.err
    assert not (tmp_path / "c.json").exists()


def test_a_page_and_a_calibration_are_not_mixed_up(crag, cases, tmp_path):
    page = tmp_path / "cal.html"
    assert "--out-html" in crag("calibrate", cases, "--out", page).err
    assert not page.exists()
    page.write_text("<p>Mine</p>")
    for command, option in (("calibrate", "--out-html"), ("eval", "--out")):
        assert "would overwrite" in crag(command, cases, option, page).err
    assert crag("eval", cases, "--grader", "lexical", "--keep", page).status == 1
    assert page.read_text() == "<p>Mine</p>"


def test_a_wrong_bound_is_named_by_its_flag(crag, cases, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        crag("calibrate", cases, "--max-false-correct", "25")
    assert "--max-false-correct: must be a share" in capsys.readouterr().err
    options = ("--max-escalated", "0.5", "--grader", "lexical", "--out", tmp_path / "c.json")
    assert "--max-escalated bounds a cascade" in crag("calibrate", cases, *options).err


def test_a_wrong_file_is_explained(crag, cases, tmp_path):
    assert "There is no calibration at" in crag("eval", cases, "--calibration", tmp_path / "absent").err
    assert "Check the path" in crag("eval", cases, "--calibration", tmp_path).err
    for question in (None, QUESTION):
        assert "crag label LOG" in crag("eval", write_log(tmp_path, [record(question)])).err
