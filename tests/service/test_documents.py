from contextlib import closing, nullcontext

import pytest
from qdrant_client import QdrantClient

from examples.service.documents import Documents
from examples.service.failures import ServiceError
from tests.support.servers import FakeOpenAI, Raw


@pytest.mark.parametrize(("fault", "status"), [(Raw(500), 503), (Raw(drop=True), 503), (Raw(401), 502)])
def test_a_failing_qdrant_server_is_not_blamed_on_the_generator(fault, status):
    with FakeOpenAI(fault) as server, closing(QdrantClient(url=server.url, check_compatibility=False)) as client:
        server.reply = Raw(body={"result": {"exists": False}})
        documents = Documents("acme", client, nullcontext())
        assert documents.nearest("Why?", 1) == []
        server.reply = fault
        with pytest.raises(ServiceError) as caught:
            documents.nearest("Why?", 1)
    assert caught.value.status == status and caught.value.code.startswith("index_")
