import pytest

from llama_index_crag import DEFAULT_REFUSAL
from tests.support.service import running

QUESTION = "How much does delivery cost?"


@pytest.mark.slow
def test_the_command_alone_quotes_answers_on_loopback_and_keeps_nothing(tmp_path):
    with running(tmp_path) as service:
        assert service.http.base_url.host == "127.0.0.1"
        for stream in (False, True):
            answer = service.answer("meals", QUESTION, stream)
            assert "£4.50" in answer["answer"] and answer["sources"][0]["file_name"] == "delivery.txt"
            assert "lentil" not in answer["answer"].lower()
        assert service.answer("meals", "Who won the 1998 World Cup?")["answer"] == DEFAULT_REFUSAL
        assert "£4.50" not in service.answer("suppliers", QUESTION)["answer"]
        assert service.answer("meals", "hi")["sources"] == []
        assert [record["question"] for record in service.decisions("suppliers")] == [QUESTION]
        assert list(tmp_path.glob("crag-service-*"))
    assert [service.output.read_text().count(token) for token in service.tokens.values()] == [1, 1]
    assert not list(tmp_path.glob("crag-service-*"))
    assert any(line.startswith("A demo:") for line in service.output.read_text().splitlines())
