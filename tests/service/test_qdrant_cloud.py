from contextlib import closing, nullcontext
from functools import partial

import pytest

from examples.service import assembly
from examples.service.config import Config
from examples.service.documents import Documents, ServerClient
from examples.service.failures import WAIT, ServiceError
from tests.support.qdrant_cloud import FakeQdrantCloud, throttled

pytestmark = pytest.mark.models

OLD, NEW = "The old menu has fish. " * 100, "The new menu has dahl."


@pytest.fixture
def cloud():
    with FakeQdrantCloud() as server:
        yield server


@pytest.fixture
def start(cloud, tmp_path):
    """Gives the documents as a newly started service has them."""
    with closing(ServerClient(url=cloud.url, check_compatibility=False)) as client:
        yield partial(Documents, "acme", client, nullcontext(), tmp_path / "change.json")


def texts(documents):
    return [node.text for node in documents.nearest("What is on the menu?", 20)]


def test_strict_mode_lets_a_document_be_replaced_and_deleted(start):
    documents = start()
    assert documents.add("menu.md", OLD)[1] == 3
    document_id, _ = documents.add("menu.md", NEW)
    assert texts(documents) == [NEW]
    documents.delete(document_id)
    assert texts(documents) == []
    with pytest.raises(ServiceError, match="no such document"):
        documents.delete(document_id)


@pytest.mark.parametrize(("header", "wait"), [("7", 7), ("", WAIT), ("Wed, 21 Oct 2026 07:28:00 GMT", WAIT)])
def test_a_throttled_question_is_retryable_after_the_wait_that_qdrant_asks_for(cloud, start, header, wait):
    documents = start()
    documents.add("menu.md", NEW)
    cloud.faults["POST /points/query"] = throttled(header)
    with pytest.raises(ServiceError) as caught:
        texts(documents)
    assert (caught.value.status, caught.value.code, caught.value.retry_after) == (503, "index_unavailable", wait)


@pytest.mark.parametrize("route", ["PUT", "PUT /index", "PUT /points", "POST /points/delete"])
def test_a_throttled_change_is_finished_after_a_restart(cloud, start, route):
    cloud.faults[route] = throttled()
    with pytest.raises(ServiceError) as caught:
        start().add("menu.md", NEW)
    assert caught.value.retry_after == 7 and texts(start()) == [NEW]


@pytest.mark.parametrize(
    ("url", "port"), [("https://127.0.0.1", 443), ("https://127.0.0.1:6333", 6333), ("http://127.0.0.1", 6333)]
)
def test_an_address_without_a_port_takes_the_usual_one(monkeypatch, url, port):
    monkeypatch.setattr(assembly, "ServerClient", partial(ServerClient, check_compatibility=False))  # Sends nothing.
    config = Config(tenants={"a": {"token": "a-long-enough-secret-token"}}, qdrant={"url": url})
    with closing(assembly.open_qdrant(config)) as client:
        assert client.http.client.host.rstrip("/") == f"{url.partition(':')[0]}://127.0.0.1:{port}"
