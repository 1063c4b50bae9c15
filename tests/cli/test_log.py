import gzip
import io
import json
import sys

import pytest

from llama_index_crag import CorrectivePostprocessor
from llama_index_crag.cli.ask import PrintedAnswer, open_log
from llama_index_crag.monitoring import read_log
from tests.support.nodes import nodes
from tests.support.parts import BAD, QUESTION, BrokenGrader, WordGrader
from tests.support.report_logs import record


def test_a_shadow_answer_is_shown_and_its_refusal_logged(tmp_path):
    monitor = open_log(tmp_path / "log", text=True)
    correction = CorrectivePostprocessor(WordGrader(), shadow=True, monitor=monitor).correct(QUESTION, nodes(BAD))
    assert not correction.ungraded
    answer = PrintedAnswer.quoting(correction)
    assert BAD in answer.render()
    assert (answer.to_dict()["refused"], answer.to_dict()["correction"]["refused"]) == (False, True)
    assert [(r["question"], r["refused"]) for r in read_log(tmp_path / "log")] == [(QUESTION, True)]


@pytest.mark.models
def test_shadow_mode_says_what_would_have_happened(crag):
    run = crag("ask", "meals", "Who won the 1998 World Cup?", "--shadow")
    assert "would be refused" in run.err


def test_a_log_that_cannot_be_written_is_an_error_at_once(tmp_path):
    with pytest.raises(OSError, match=tmp_path.name):
        open_log(tmp_path)


RECORD = json.dumps(record()).encode() + b"\n"


@pytest.mark.parametrize(
    "content",
    [b'{"format": 1, "question": "Why?", "answerable": true}\n', b"# Notes\n", gzip.compress(RECORD, mtime=0)],
)
def test_a_file_that_is_no_plain_log_is_left_alone(crag, tmp_path, content):
    (path := tmp_path / "labels.jsonl").write_bytes(content)
    run = crag("ask", "meals", QUESTION, "--log", path)
    assert (run.status, path.read_bytes()) == (1, content)
    assert "labels.jsonl is " in run.err


@pytest.mark.parametrize("content", [b"", RECORD, RECORD + RECORD[:30], RECORD[9:] + RECORD])
def test_a_torn_log_is_still_a_log(tmp_path, content):
    (path := tmp_path / "log").write_bytes(content)
    CorrectivePostprocessor(WordGrader(), monitor=open_log(path)).correct(QUESTION, nodes(BAD))
    assert list(read_log(path))[-1]["id"]


@pytest.mark.models
def test_without_an_llm_neither_command_logs_an_answer(crag, tmp_path, monkeypatch):
    options = ("--grader", "lexical", "--log", tmp_path / "log", "--log-text")
    monkeypatch.setattr(sys, "stdin", io.StringIO(QUESTION))
    crag("ask", "meals", QUESTION, *options)
    crag("chat", "meals", *options)
    assert [(r["question"], "answer" in r) for r in read_log(tmp_path / "log")] == [(QUESTION, False)] * 2


def test_an_ungraded_question_shows_no_confidence():
    correction = CorrectivePostprocessor(BrokenGrader()).correct(QUESTION, nodes(BAD))
    assert "Verdict: not graded, so taken as Ambiguous\n" in PrintedAnswer.quoting(correction).render()
