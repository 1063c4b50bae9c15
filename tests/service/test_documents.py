from contextlib import closing, nullcontext

import pytest
from pydantic import ValidationError
from qdrant_client import QdrantClient

from examples.service.documents import Documents
from examples.service.failures import ServiceError
from examples.service.schemas import Question
from llama_index_crag.text.clean import clean_question
from tests.support.servers import FakeOpenAI, Raw


@pytest.mark.models
@pytest.mark.parametrize(("fault", "status"), [(Raw(500), 503), (Raw(drop=True), 503), (Raw(401), 502)])
def test_a_failing_qdrant_server_is_not_blamed_on_the_generator(fault, status, tmp_path):
    with FakeOpenAI(fault) as server, closing(QdrantClient(url=server.url, check_compatibility=False)) as client:
        server.reply = Raw(body={"result": {"exists": False}})
        documents = Documents("acme", client, nullcontext(), tmp_path / "change.json")
        assert documents.nearest("Why?", 1) == []
        server.reply = fault
        with pytest.raises(ServiceError) as caught:
            documents.nearest("Why?", 1)
    assert caught.value.status == status and caught.value.code.startswith("index_")


@pytest.mark.models
@pytest.mark.parametrize("step", ["upload_points", "delete"])
def test_a_replacement_that_is_cut_short_is_finished_before_the_next_use(tmp_path, monkeypatch, step):
    def killed(*args, **kwargs):
        raise KeyboardInterrupt

    with closing(QdrantClient(path=str(tmp_path / "qdrant"))) as client:
        documents = Documents("acme", client, nullcontext(), tmp_path / "change.json")
        assert documents.add("menu.md", "The old menu has fish. " * 100)[1] == 3
        monkeypatch.setattr(client, step, killed)
        with pytest.raises(KeyboardInterrupt):
            documents.add("menu.md", "The new menu has dahl.")
    with closing(QdrantClient(path=str(tmp_path / "qdrant"))) as client:
        found = Documents("acme", client, nullcontext(), tmp_path / "change.json").nearest("What is on the menu?", 20)
    assert [node.text for node in found] == ["The new menu has dahl."] and not (tmp_path / "change.json").exists()


def test_no_question_is_let_in_that_the_library_takes_for_blank():
    blank = [char for char in map(chr, [*range(0x20000), *range(0xE0000, 0xE0200)]) if not clean_question(char).strip()]
    assert "\u200b" in blank
    for char in blank:
        with pytest.raises(ValidationError):
            Question(question=char)
