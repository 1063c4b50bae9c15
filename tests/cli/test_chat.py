import io
import sys

import pytest

from tests.support.servers import FakeOpenAI, Raw

pytestmark = pytest.mark.models


def test_a_piped_conversation_without_an_llm(crag, monkeypatch, tmp_path):
    lines = "\ufeffHow long can the lentil dahl be frozen for?\r\n\nWhat about the fish pie?\nthanks\n/exit\nunread\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
    result = crag("chat", "meals", "--grader", "lexical", "--log", tmp_path / "log")
    assert result.status == 0
    assert result.out.endswith("Ask a question about the documents.\n\nVerdict: not graded\n\n")
    assert "lentil-dahl.md" in result.out
    assert "Read as: How long can the lentil dahl be frozen for? What about the fish pie?" in result.out
    assert "Do not freeze the fish pie" in result.out
    assert len((tmp_path / "log").read_text().splitlines()) == 3


def test_between_turns_the_folder_is_free_and_may_change(crag, monkeypatch, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (folder / "report.txt").write_text("Acme revenue was 5M.")
    question = "What was Acme revenue?"

    def typing():
        yield question
        (folder / "report.txt").write_text("Acme revenue was 10M.")
        assert "10M" in crag("ask", folder, question, "--grader", "lexical").out
        yield question
        yield ""

    keyboard, lines = io.StringIO(), typing()
    keyboard.readline = lambda: next(lines)
    monkeypatch.setattr(sys, "stdin", keyboard)
    result = crag("chat", folder, "--grader", "lexical")
    assert result.status == 0
    assert "my earlier answer was wrong or is out of date" in result.out


def test_an_llm_writes_the_answer_and_its_failure_ends_only_the_turn(crag, monkeypatch):
    question = "How long can the lentil dahl be frozen for?\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(question))
    with FakeOpenAI("Three months.") as server:
        answer = crag("chat", "meals", "--json", "--grader", "lexical", "--api-base", server.url).json
    assert (answer["answer"], answer["notices"], len(server.requests)) == ("Three months.", [], 1)

    monkeypatch.setattr(sys, "stdin", io.StringIO(question * 2))
    with FakeOpenAI(Raw(401, {"error": {"message": "Wrong key"}})) as server:
        result = crag("chat", "meals", "--grader", "lexical", "--api-base", server.url)
    assert (result.status, result.err.count("The LLM failed")) == (1, 2)
