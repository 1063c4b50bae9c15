"""A small index whose rankings are set by hand, with one answer that the first retrieval misses."""

import math
from itertools import pairwise
from types import SimpleNamespace
from uuid import NAMESPACE_URL, uuid5

from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.retrievers import VectorIndexRetriever
from llama_index.core.schema import NodeRelationship, RelatedNodeInfo, TextNode
from llama_index.vector_stores.qdrant import QdrantVectorStore
from pydantic import Field
from qdrant_client import AsyncQdrantClient, QdrantClient

from llama_index_crag import CorrectivePostprocessor, CorrectiveQueryEngine, correction_of
from tests.support.llms import ScriptedLLM
from tests.support.parts import WEAK, WordGrader
from tests.support.responses import ask

QUESTION, GAP_QUERY = "Which allergen is in XK-4471?", "recipe"
ANSWER = "It holds sesame oil."
"""It shares no word with either query, so keywords do not find it."""
ROUTES = ["further down", "gap query", "part number", "next chunk", "previous chunk"]


class TwoQueryEmbedding(BaseEmbedding):
    """`GAP_QUERY` lies along the second axis, and any other query along the first."""

    queries: list[str] = Field(default_factory=list)

    def _get_query_embedding(self, query):
        self.queries.append(query)
        return [0.0, 1.0, 0.0] if query == GAP_QUERY else [1.0, 0.0, 0.0]

    async def _aget_query_embedding(self, query):
        return self._get_query_embedding(query)

    def _get_text_embedding(self, text):
        raise AssertionError("Each chunk has its own vector.")


def chunk(text, to_question=0.0, to_gap=0.0, owner="ours", **metadata):
    """A node with these similarities to the two queries. Its owner is also its document."""
    return TextNode(
        id_=str(uuid5(NAMESPACE_URL, text)),
        text=text,
        embedding=[to_question, to_gap, math.sqrt(1 - to_question**2 - to_gap**2)],
        metadata={"owner": owner, **metadata},
        excluded_embed_metadata_keys=["owner"],
        excluded_llm_metadata_keys=["owner"],
        relationships={NodeRelationship.SOURCE: RelatedNodeInfo(node_id=owner)},
    )


def link(*chunks):
    for before, after in pairwise(chunks):
        before.relationships[NodeRelationship.NEXT] = RelatedNodeInfo(node_id=after.node_id)
        after.relationships[NodeRelationship.PREVIOUS] = RelatedNodeInfo(node_id=before.node_id)
    return list(chunks)


def crowd():
    """More irrelevant chunks than a look reads of either ranking."""
    return [chunk(f"Van {n} runs on electricity.", 0.6 - n / 100, 0.6 - n / 100) for n in range(30)]


def corpus(route="further down", first=WEAK, answer=ANSWER, **options):
    """The top two are `first` and an irrelevant chunk. Only `route` leads to the answer, which is the last chunk."""
    similarities = {"best vector": (0.99, 0), "further down": (0.595, 0), "gap query": (0, 0.9)}.get(route, (0, 0))
    best = chunk(first, 0.9)
    wanted = chunk(f"XK-4471: {answer}" if route == "part number" else answer, *similarities, **options)
    link(*{"next chunk": (best, wanted), "previous chunk": (wanted, best)}.get(route, ()))
    return [best, *crowd(), wanted]


def index_of(chunks, store="default"):
    context = StorageContext.from_defaults(vector_store=_embedded_qdrant() if store == "qdrant" else None)
    return VectorStoreIndex(chunks, storage_context=context, embed_model=TwoQueryEmbedding())


def _embedded_qdrant():
    """Its two clients share their collections, as they would on a server."""
    client, aclient = QdrantClient(":memory:"), AsyncQdrantClient(":memory:")
    aclient._client.collections = client._client.collections
    return QdrantVectorStore("menu", client=client, aclient=aclient, index_doc_id=False)


def retriever_of(index, **options):
    return VectorIndexRetriever(index, similarity_top_k=2, **options)


def honest(prompt):
    return "Sesame." if "sesame" in prompt else f"[NONE: {GAP_QUERY}]\nI could not find it."


def query(mode, retriever, corrector=None, llm=None, question=QUESTION, **options):
    """All that can be seen of one query."""
    corrector, llm = corrector or CorrectivePostprocessor(WordGrader()), llm or ScriptedLLM(honest)
    engine = CorrectiveQueryEngine.from_args(retriever, llm, corrector=corrector, **options)
    response, text = ask(mode, engine, question)
    sources = [node.text for node in response.source_nodes]
    return SimpleNamespace(text=text, sources=sources, prompts=llm.prompts, correction=correction_of(response))
