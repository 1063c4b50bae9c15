"""One tenant's documents, in a Qdrant collection of their own."""

import asyncio
import json
import logging
import os
import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from uuid import NAMESPACE_URL, UUID, uuid5

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.schema import (
    MetadataMode,
    NodeRelationship,
    NodeWithScore,
    QueryBundle,
    RelatedNodeInfo,
    TextNode,
)
from llama_index.core.vector_stores import VectorStoreQuery
from llama_index.vector_stores.qdrant import QdrantVectorStore
from qdrant_client import QdrantClient
from qdrant_client.common.client_exceptions import QdrantException
from qdrant_client.http.exceptions import ApiException
from qdrant_client.models import FieldCondition, Filter, HasIdCondition, MatchValue, PayloadSchemaType

from llama_index_crag.encoder.embedding import LocalEmbedding

from .failures import WAIT, ServiceError, seconds_to_wait

logger = logging.getLogger(__name__)

_SPLITTER = SentenceSplitter(
    chunk_size=1000,  # About the 256 tokens that the embedder was trained on.
    chunk_overlap=0,
    tokenizer=list,  # So that the size is in characters.
    paragraph_separator="\n\n",
    chunking_tokenizer_fn=re.compile(r"(?<=[.!?] )|(?<=[\n。])").split,  # The default needs NLTK's data.
)


class ServerClient(QdrantClient):
    """The stock uploader retries a 429 without end, while the tenant's questions wait. This one raises it."""

    def upload_points(self, collection_name: str, points: Any, batch_size: int = 64, *_: Any, **__: Any) -> None:
        for start in range(0, len(points), batch_size):
            self.upsert(collection_name, points[start : start + batch_size])


class Documents:
    """`turn` is held around each use of `client`: a lock for embedded Qdrant, which is not thread-safe.

    Qdrant has no transactions. So a change is first saved in the file `journal`, and one that was cut short is
    finished from there before the documents are used again.
    """

    def __init__(self, owner: str, client: QdrantClient, turn: AbstractContextManager[object], journal: Path) -> None:
        self._journal = journal
        self._collection = f"tenant-{owner}"
        self._client = client
        self._turn = turn
        self._needs_index = bool(client.init_options.get("url"))  # Embedded Qdrant has none, and warns of one.
        self._store = QdrantVectorStore(self._collection, client=client, index_doc_id=False)
        self._embedder = LocalEmbedding()
        self._writing = threading.Lock()

    def add(self, file_name: str, text: str) -> tuple[str, int]:
        """Gives the document's id and its number of chunks. It replaces a document of the same name."""
        document = uuid5(NAMESPACE_URL, f"{self._collection}/{file_name}")
        nodes = [_node(document, file_name, number, piece) for number, piece in enumerate(_SPLITTER.split_text(text))]
        vectors = self._embedder.get_text_embedding_batch([node.get_content(MetadataMode.EMBED) for node in nodes])
        for node, vector in zip(nodes, vectors, strict=True):
            node.embedding = vector
        with self._writing:
            self._finish_change()
            self._change(str(document), nodes)
        return str(document), len(nodes)

    def delete(self, document_id: str) -> None:
        with self._writing:
            self._finish_change()
            with self._qdrant():
                exists = self._client.collection_exists(self._collection)
                if not exists or not self._client.scroll(self._collection, self._chunks_of(document_id), limit=1)[0]:
                    raise ServiceError(404, "not_found", "This agent has no such document.")
            self._change(document_id, [])

    def _change(self, document_id: str, nodes: list[TextNode]) -> None:
        """Make these nodes the whole of the document."""
        draft = self._journal.with_suffix(".draft")
        with self._qdrant():
            draft.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with draft.open("w", encoding="utf-8") as file:
                json.dump({"format": 1, "document_id": document_id, "nodes": [n.to_dict() for n in nodes]}, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._journal)
        self._finish_change()

    def _finish_change(self) -> None:
        """Carry out the change in the journal, if there is one. Doing so twice does no harm."""
        if not self._journal.exists():
            return
        change = json.loads(self._journal.read_text(encoding="utf-8"))
        nodes = [TextNode.from_dict(node) for node in change["nodes"]]
        try:
            with self._qdrant():
                if nodes:
                    self._store.add(list(nodes))
                surplus = self._chunks_of(change["document_id"])
                if nodes:
                    surplus.must_not = [HasIdCondition(has_id=[node.id_ for node in nodes])]
                self._client.delete(self._collection, surplus)
        except ServiceError as error:
            if error.retry_after is None:  # A change that Qdrant refuses must not block every later request.
                self._journal.unlink()
            raise
        self._journal.unlink()

    def nearest(self, question: str, top_k: int) -> list[NodeWithScore]:
        query = VectorStoreQuery(self._embedder.get_query_embedding(question), top_k)
        if self._journal.exists():
            with self._writing:
                self._finish_change()
        with self._qdrant():
            if not self._client.collection_exists(self._collection):
                return []
            found = self._store.query(query)
        pairs = zip(found.nodes or (), found.similarities or (), strict=True)
        return [NodeWithScore(node=node, score=score) for node, score in pairs]

    def _chunks_of(self, document_id: str) -> Filter:
        """Qdrant Cloud's strict mode refuses a filter on a field without an index, so this sees to the index first.

        The vector store would make it only along with the collection, and never again if that was cut short.
        """
        if self._needs_index:
            self._client.create_payload_index(self._collection, "doc_id", PayloadSchemaType.KEYWORD)
            self._needs_index = False
        return Filter(must=[FieldCondition(key="doc_id", match=MatchValue(value=document_id))])

    @contextmanager
    def _qdrant(self) -> Iterator[None]:
        try:
            with self._turn:
                yield
        except QdrantException as error:  # A 429 with Retry-After, which is no ApiException.
            logger.warning("Qdrant is limiting the rate of requests.")
            wait = seconds_to_wait(getattr(error, "retry_after_s", WAIT))
            raise ServiceError(503, "index_unavailable", "Qdrant is busy. Try again.", wait) from None
        except ApiException as error:
            logger.warning("Qdrant failed: %s", type(error).__name__)
            status = getattr(error, "status_code", None) or 503
            if status >= 500 or status == 429:
                raise ServiceError(503, "index_unavailable", "Qdrant is unavailable. Try again.", WAIT) from None
            raise ServiceError(502, "index_failed", f"Qdrant answered {status}. Tell the operator.") from None
        except (OSError, sqlite3.OperationalError) as error:  # Embedded Qdrant's file is locked, or the disk is full.
            logger.warning("The index cannot be used: %s", error)
            raise ServiceError(503, "index_unavailable", "The index is unavailable. Try again.", WAIT) from None


class Nearest(BaseRetriever):
    """Embedded Qdrant admits one client, so async queries use the sync one, from a thread."""

    def __init__(self, documents: Documents, top_k: int) -> None:
        super().__init__()
        self._documents, self._top_k = documents, top_k

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return self._documents.nearest(query_bundle.query_str, self._top_k)

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await asyncio.to_thread(self._retrieve, query_bundle)


def _node(document: UUID, file_name: str, number: int, text: str) -> TextNode:
    return TextNode(
        id_=str(uuid5(document, str(number))),
        text=text,
        metadata={"file_name": file_name, "chunk_index": number},
        excluded_embed_metadata_keys=["chunk_index"],
        excluded_llm_metadata_keys=["chunk_index"],
        relationships={NodeRelationship.SOURCE: RelatedNodeInfo(node_id=str(document))},
    )
