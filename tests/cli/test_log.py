from argparse import ArgumentParser

import pytest

from llama_index_crag import CorrectivePostprocessor
from llama_index_crag.cli import log
from llama_index_crag.cli.answer import Answer
from llama_index_crag.monitoring import read_log
from tests.support.nodes import nodes
from tests.support.parts import BAD, QUESTION, WordGrader


def monitor_of(*words):
    log.add_arguments(parser := ArgumentParser())
    return log.from_arguments(parser.parse_args(map(str, words)))


def test_a_shadow_answer_is_shown_and_its_refusal_logged(tmp_path, capsys):
    monitor = monitor_of("--log", tmp_path / "log", "--log-text")
    correction = CorrectivePostprocessor(WordGrader(), shadow=True, monitor=monitor).correct(QUESTION, nodes(BAD))
    assert BAD in log.as_given(Answer.quoting(correction)).render()
    assert "would be refused" in capsys.readouterr().err
    assert [(r["question"], r["refused"]) for r in read_log(tmp_path / "log")] == [(QUESTION, True)]


def test_a_log_that_cannot_be_written_is_an_error_at_once(tmp_path):
    with pytest.raises(ValueError, match="add --log FILE"):
        monitor_of("--log-text")
    with pytest.raises(ValueError, match="Cannot write the log"):
        monitor_of("--log", tmp_path)
