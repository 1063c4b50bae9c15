"""Finding further candidates in the user's own index, and never one that their own retriever could not give.

Every candidate is the result of a query through that retriever, and then passes the engine's postprocessors. Keywords
and neighbours only suggest ids, and the retriever is then asked for those ids under all its restrictions.
"""

import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, TypeGuard, TypeVar

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.indices.vector_store.retrievers import VectorIndexRetriever
from llama_index.core.schema import IndexNode, NodeRelationship, NodeWithScore, QueryBundle
from llama_index.core.vector_stores import SimpleVectorStore

from llama_index_crag.runtime.calls import AWAITING, Calls, run_in_thread
from llama_index_crag.runtime.nodes import copy_of
from llama_index_crag.sources.keywords import NodeKeywords, keywords_of_corpus

Key = TypeVar("Key", bound=Hashable)
Postprocess = Callable[[Calls, list[NodeWithScore], QueryBundle], Awaitable[list[NodeWithScore]]]

_DEPTH = 20
"""How far past the retrieved nodes a ranking is read, and how many candidates the postprocessors get."""
_KEYWORD_HITS = 500
"""The most hits that are tried, when the best ones are not this user's to see."""
_RANK_OFFSET = 5
"""The constant of reciprocal rank fusion. The usual 60 suits long lists, and would flatten ours."""


def fuse(*rankings: Iterable[Key]) -> dict[Key, float]:
    """Reciprocal rank fusion: a score for everything that is in any of the rankings, best first."""
    scores: defaultdict[Key, float] = defaultdict(float)
    for ranking in rankings:
        for rank, key in enumerate(ranking):
            scores[key] += 1 / (_RANK_OFFSET + rank)
    return dict(sorted(scores.items(), key=lambda item: -item[1]))


def can_go_deeper(retriever: BaseRetriever) -> TypeGuard[VectorIndexRetriever]:
    """A subclass or any other retriever may restrict its results in ways that a changed copy would lose."""
    return type(retriever) is VectorIndexRetriever


@dataclass(frozen=True)
class Candidate:
    """A node with its fused score. `side` is 1 if it follows a node of the evidence, -1 if it precedes one, else 0."""

    node: NodeWithScore
    score: float
    side: int = 0


@dataclass(frozen=True)
class Room:
    """The tokens of question and evidence that fit into one call of the generator, and the nodes to add at most."""

    tokens: int
    nodes: int | None = None


class OwnIndex:
    """The user's index, as one query may search it. `postprocess` runs the engine's postprocessors, if it has any."""

    def __init__(
        self, retriever: BaseRetriever, postprocess: Postprocess | None, question: QueryBundle, room: Room
    ) -> None:
        # A copy keeps the filters that it has now, in case the app gives it others for its next user.
        self._retriever = copy(retriever) if can_go_deeper(retriever) else retriever
        self._postprocess, self._question, self.room = postprocess, question, room
        self._ranking: list[NodeWithScore] | None = None

    @property
    def runs_users_code(self) -> bool:
        return self._postprocess is not None or self.needs_other_words

    @property
    def needs_other_words(self) -> bool:
        """Whether all that can be done is to ask the retriever again."""
        return not can_go_deeper(self._retriever)

    async def question_to_retrieve(self, calls: Calls) -> QueryBundle:
        """The question, such that the first retrieval and a look share one embedding.

        A sync retrieval leaves its embedding in the bundle. An async one does not, and other retrievers, nested or
        beside this one, rely on that.
        """
        if calls is AWAITING and can_go_deeper(self._retriever) and not self._retriever.object_map:
            self._question = copy(self._question)
            await self._embed(calls, self._question)
        return self._question

    async def candidates(self, calls: Calls, query: str, evidence: Sequence[NodeWithScore]) -> list[Candidate]:
        """The best candidates for the question and for `query`, if there is one, and the neighbours of `evidence`.

        They include the nodes that were retrieved at first, since a postprocessor may judge one node by the others.
        """
        retriever = self._retriever
        sides: dict[str, int] = {}
        if can_go_deeper(retriever):
            if self._ranking is None:
                self._question = copy(self._question)
                await self._embed(calls, self._question)
                self._ranking = await _rank(calls, retriever, self._question)
            asked = self._reworded(query) if query else self._question
            await self._embed(calls, asked)
            rankings = [self._ranking, await _rank(calls, retriever, asked)] if query else [self._ranking]
            hits = await _keyword_hits(calls, retriever, asked, [node for found in rankings for node in found])
            sides = _neighbours_of(evidence)
            neighbours = await _among(calls, retriever, asked, sides)
            if retriever._vector_store_query_mode != "default":
                hits, neighbours = (_scored_as_in(rankings[-1], nodes) for nodes in (hits, neighbours))
            rankings.append(hits)
            extra = [*self._ranking[: retriever.similarity_top_k], *neighbours]
        else:
            asked = self._reworded(query)
            rankings, extra = [await calls.either(retriever.retrieve, retriever.aretrieve, asked)], []
        scores = fuse(*([node.node_id for node in found] for found in rankings))
        nodes = {node.node_id: node for found in (extra, *rankings) for node in found}
        wanted = dict.fromkeys([*list(scores)[:_DEPTH], *(node.node_id for node in extra)])
        allowed = [copy_of(nodes[node_id]) for node_id in wanted]
        if self._postprocess:
            allowed = await self._postprocess(calls, allowed, asked)
        found = (Candidate(node, scores.get(node.node_id, 0.0), sides.get(node.node_id, 0)) for node in allowed)
        return sorted(found, key=lambda candidate: -candidate.score)

    def _reworded(self, query: str) -> QueryBundle:
        """A copy, since a subclass of the bundle may say who is asking."""
        asked = copy(self._question)
        asked.query_str, asked.embedding, asked.custom_embedding_strs = query, None, None
        return asked

    async def _embed(self, calls: Calls, asked: QueryBundle) -> None:
        retriever = self._retriever
        is_missing = asked.embedding is None and asked.embedding_strs
        if can_go_deeper(retriever) and is_missing and _needs_embedding(retriever):
            model = retriever._embed_model
            twins = model.get_agg_embedding_from_queries, model.aget_agg_embedding_from_queries
            asked.embedding = await calls.either(*twins, asked.embedding_strs)


def _scored_as_in(ranking: Sequence[NodeWithScore], nodes: Sequence[NodeWithScore]) -> list[NodeWithScore]:
    """A hybrid search scales its scores to the nodes that it was asked about, which would fool a user's cut-off."""
    scores = {node.node_id: node.score or 0.0 for node in ranking}
    lowest = min(scores.values(), default=0.0)
    return [NodeWithScore(node=node.node, score=scores.get(node.node_id, lowest)) for node in nodes]


def _neighbours_of(evidence: Sequence[NodeWithScore]) -> dict[str, int]:
    sides = (NodeRelationship.PREVIOUS, -1), (NodeRelationship.NEXT, 1)
    related = ((node.node.relationships.get(kind), side) for kind, side in sides for node in evidence)
    return {info.node_id: side for info, side in related if info is not None and not isinstance(info, list)}


# LlamaIndex has no public way to change a retriever's depth or ids, so the rest of this file uses its privates.


def _needs_embedding(retriever: VectorIndexRetriever) -> bool:
    return retriever._vector_store.is_embedding_query and retriever._vector_store_query_mode not in _WITHOUT_VECTORS


_WITHOUT_VECTORS = ("text_search", "sparse")


async def _rank(
    calls: Calls, retriever: VectorIndexRetriever, asked: QueryBundle, ids: Sequence[str] = ()
) -> list[NodeWithScore]:
    """What a copy of the retriever gives that goes further down its ranking, of all its nodes or of these `ids`."""
    twin, depth = copy(retriever), retriever.similarity_top_k + _DEPTH
    twin._similarity_top_k = depth
    twin._sparse_top_k, twin._hybrid_top_k = (k and max(k, depth) for k in (twin._sparse_top_k, twin._hybrid_top_k))
    twin._node_ids = list(ids) or retriever._node_ids
    # Unlike `retrieve`, these run no nested retriever or query engine. A node that stands for one is left out.
    found = await calls.either(twin._retrieve, twin._aretrieve, asked)
    return [
        each
        for each in found
        if not (isinstance(each.node, IndexNode) and (each.node.obj or each.node.index_id in retriever.object_map))
        and (not retriever._doc_ids or each.node.ref_doc_id in retriever._doc_ids)
    ]


async def _among(
    calls: Calls, retriever: VectorIndexRetriever, asked: QueryBundle, ids: Collection[str]
) -> list[NodeWithScore]:
    """Those of the nodes that the retriever may give, in the order of `ids`."""
    store = retriever._vector_store
    # These two are known to apply ids together with filters. Another store may apply them instead.
    if not any(type(store).query is kind.query and type(store).aquery is kind.aquery for kind in _known_stores()):
        return []
    allowed = set(ids).intersection(retriever._node_ids) if retriever._node_ids else set(ids)
    if not allowed or (retriever._node_ids == [] and isinstance(store, SimpleVectorStore)):
        return []
    found = {node.node_id: node for node in await _rank(calls, retriever, asked, sorted(allowed))}
    return [found[node_id] for node_id in ids if node_id in found]


def _known_stores() -> list[Any]:
    qdrant = sys.modules.get("llama_index.vector_stores.qdrant")
    return [SimpleVectorStore, *([qdrant.QdrantVectorStore] if qdrant else [])]


async def _keyword_hits(
    calls: Calls, retriever: VectorIndexRetriever, asked: QueryBundle, at_hand: Sequence[NodeWithScore]
) -> list[NodeWithScore]:
    """The best nodes by keywords: of the whole index where its nodes are in this process, or else of `at_hand`."""

    def search_corpus() -> list[str]:
        keywords = _keywords_of(retriever)
        return keywords.best(asked.query_str, _KEYWORD_HITS) if keywords else []

    ids = await calls.either(search_corpus, lambda: run_in_thread(search_corpus))
    hits = await _among(calls, retriever, asked, ids[:_DEPTH])
    if len(hits) < _DEPTH // 2:
        hits += await _among(calls, retriever, asked, ids[_DEPTH:])
    if hits:
        return hits
    nodes = {node.node_id: node for node in at_hand}
    best = await calls.compute(lambda: NodeKeywords([n.node for n in nodes.values()]).best(asked.query_str, _DEPTH))
    return [nodes[node_id] for node_id in best]


def _keywords_of(retriever: VectorIndexRetriever) -> NodeKeywords | None:
    index, store = retriever._index, retriever._vector_store
    if not isinstance(store, tuple(_known_stores())):
        return None
    if not store.stores_text or index._store_nodes_override:
        ids = index.index_struct.nodes_dict
        state = len(ids), next(reversed(ids), None)
        return keywords_of_corpus(index, state, lambda: index.docstore.get_nodes(list(ids.values()), False))
    return _keywords_of_embedded_qdrant(store)


def _keywords_of_embedded_qdrant(store: Any) -> NodeKeywords | None:
    local: Any = getattr(store.client, "_client", None)
    if type(local).__name__ != "QdrantLocal":
        return None
    count = store.client.count(store.collection_name).count
    # Replacing a document may leave the count as it was. The list of all ids that were ever added still grows.
    ever_added = len(getattr(local.collections.get(store.collection_name), "ids_inv", ()))
    return keywords_of_corpus(store, (count, ever_added), lambda: store.get_nodes(limit=count))
