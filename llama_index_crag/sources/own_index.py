"""Finding further candidates in the user's own index, and never one that their own retriever could not give.

Every candidate is the result of a query through that retriever, and then passes the engine's postprocessors. Keywords
and neighbours only suggest ids, and the retriever is then asked for those ids under all its restrictions.
"""

import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeGuard, TypeVar

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.indices.vector_store.retrievers import VectorIndexRetriever
from llama_index.core.schema import BaseNode, IndexNode, NodeRelationship, NodeWithScore, QueryBundle
from llama_index.core.vector_stores import SimpleVectorStore

from llama_index_crag.runtime.calls import AWAITING, Calls, run_in_thread
from llama_index_crag.runtime.nodes import copy_of
from llama_index_crag.sources.keywords import NodeKeywords, keywords_of_corpus

Key = TypeVar("Key", bound=Hashable)
Nodes = list[NodeWithScore]
Postprocess = Callable[[Calls, Nodes, QueryBundle], Awaitable[Nodes]]

_DEPTH = 20
"""How far past the retrieved nodes a ranking is read, and how many candidates the postprocessors get."""
_KEYWORD_HITS = 500
"""The most hits that are tried, when the best ones are not this user's to see."""
_RANK_OFFSET = 5
"""The constant of reciprocal rank fusion. The usual 60 suits long lists, and would flatten ours."""
_MODES_WITHOUT_VECTORS = ("text_search", "sparse")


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
        self._postprocess = postprocess
        self._question = question
        self.room = room
        self._ranking: Nodes | None = None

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
            await _DeepRetriever(calls, self._retriever).embed(self._question)
        return self._question

    async def candidates(self, calls: Calls, query: str, evidence: Sequence[NodeWithScore]) -> list[Candidate]:
        """The best candidates for the question and for `query`, if there is one, and the neighbours of `evidence`.

        They include the nodes that were retrieved at first, since a postprocessor may judge one node by the others.
        """
        retriever = self._retriever
        if not can_go_deeper(retriever):
            asked = self._reworded(query)
            found = await calls.either(retriever.retrieve, retriever.aretrieve, asked)
            return await self._shortlist(calls, asked, [found], unranked=[], sides={})

        deep = _DeepRetriever(calls, retriever)
        if self._ranking is None:
            self._question = copy(self._question)
            await deep.embed(self._question)
            self._ranking = await deep.rank(self._question)
        asked = self._reworded(query) if query else self._question
        await deep.embed(asked)
        rankings = [self._ranking]
        if query:
            rankings.append(await deep.rank(asked))

        hits = await deep.keyword_hits(asked, at_hand=list(chain(*rankings)))
        sides = _neighbours_of(evidence)
        neighbours = await deep.among(asked, sides)
        if deep.scales_its_scores:  # Those of a few chosen nodes would fool a user's cut-off.
            hits = _scored_as_in(rankings[-1], hits)
            neighbours = _scored_as_in(rankings[-1], neighbours)
        retrieved = self._ranking[: retriever.similarity_top_k]
        return await self._shortlist(calls, asked, [*rankings, hits], unranked=[*retrieved, *neighbours], sides=sides)

    async def _shortlist(
        self, calls: Calls, asked: QueryBundle, rankings: list[Nodes], *, unranked: Nodes, sides: dict[str, int]
    ) -> list[Candidate]:
        """The best of the rankings and all `unranked` nodes, as far as the postprocessors let them pass."""
        scores = fuse(*map(_ids_of, rankings))
        by_id = {node.node_id: node for node in chain(unranked, *rankings)}
        wanted = dict.fromkeys([*list(scores)[:_DEPTH], *_ids_of(unranked)])
        nodes = [copy_of(by_id[node_id]) for node_id in wanted]
        if self._postprocess:
            nodes = await self._postprocess(calls, nodes, asked)
        found = [Candidate(node, scores.get(node.node_id, 0.0), side=sides.get(node.node_id, 0)) for node in nodes]
        return sorted(found, key=lambda candidate: -candidate.score)

    def _reworded(self, query: str) -> QueryBundle:
        """A copy, since a subclass of the bundle may say who is asking."""
        asked = copy(self._question)
        asked.query_str = query
        asked.embedding = None
        asked.custom_embedding_strs = None
        return asked


def _ids_of(nodes: Nodes) -> list[str]:
    return [node.node_id for node in nodes]


def _scored_as_in(ranking: Nodes, nodes: Nodes) -> Nodes:
    """The nodes with the scores that they have in the ranking, or else with its lowest."""
    scores = {node.node_id: node.score or 0.0 for node in ranking}
    lowest = min(scores.values(), default=0.0)
    return [NodeWithScore(node=node.node, score=scores.get(node.node_id, lowest)) for node in nodes]


def _neighbours_of(evidence: Sequence[NodeWithScore]) -> dict[str, int]:
    """The id of each neighbour, with its `Candidate.side`."""
    sides = {}
    for relationship, side in (NodeRelationship.PREVIOUS, -1), (NodeRelationship.NEXT, 1):
        for node in evidence:
            neighbour = node.node.relationships.get(relationship)
            if neighbour is not None and not isinstance(neighbour, list):
                sides[neighbour.node_id] = side
    return sides


@dataclass(frozen=True)
class _DeepRetriever:
    """Asks a retriever for more than its top nodes. LlamaIndex has no public way to, so this uses its privates."""

    calls: Calls
    retriever: VectorIndexRetriever

    @property
    def scales_its_scores(self) -> bool:
        """Whether a node's score may depend on the other nodes that were searched, as in a hybrid search."""
        return self.retriever._vector_store_query_mode != "default"

    async def embed(self, asked: QueryBundle) -> None:
        """Put the embedding into the bundle, if the retriever needs one and it is missing."""
        mode = self.retriever._vector_store_query_mode
        is_needed = self.retriever._vector_store.is_embedding_query and mode not in _MODES_WITHOUT_VECTORS
        if is_needed and asked.embedding is None and asked.embedding_strs:
            model = self.retriever._embed_model
            asked.embedding = await self.calls.either(
                model.get_agg_embedding_from_queries, model.aget_agg_embedding_from_queries, asked.embedding_strs
            )

    async def rank(self, asked: QueryBundle, ids: Sequence[str] = ()) -> Nodes:
        """A longer ranking than the retriever's own, of all its nodes or of these `ids`."""
        depth = self.retriever.similarity_top_k + _DEPTH
        twin = copy(self.retriever)
        twin._similarity_top_k = depth
        if twin._sparse_top_k:
            twin._sparse_top_k = max(twin._sparse_top_k, depth)
        if twin._hybrid_top_k:
            twin._hybrid_top_k = max(twin._hybrid_top_k, depth)
        if ids:
            twin._node_ids = list(ids)
        # Unlike `retrieve`, these run no nested retriever or query engine.
        found = await self.calls.either(twin._retrieve, twin._aretrieve, asked)
        return [each for each in found if self._may_give(each.node)]

    async def among(self, asked: QueryBundle, ids: Collection[str]) -> Nodes:
        """Those of the nodes that the retriever may give, in the order of `ids`."""
        store = self.retriever._vector_store
        if not _applies_ids_with_filters(store):
            return []
        own_ids = self.retriever._node_ids
        allowed = set(ids).intersection(own_ids) if own_ids else set(ids)
        allows_no_node = own_ids == [] and isinstance(store, SimpleVectorStore)
        if not allowed or allows_no_node:
            return []
        found = {node.node_id: node for node in await self.rank(asked, sorted(allowed))}
        return [found[node_id] for node_id in ids if node_id in found]

    async def keyword_hits(self, asked: QueryBundle, at_hand: Nodes) -> Nodes:
        """The best nodes by keywords: of the whole index where its nodes are in this process, or else of `at_hand`."""

        def search_corpus() -> list[str]:
            keywords = self._keywords_of_index()
            return keywords.best(asked.query_str, _KEYWORD_HITS) if keywords else []

        def search_at_hand() -> Nodes:
            by_id = {node.node_id: node for node in at_hand}
            keywords = NodeKeywords([node.node for node in by_id.values()])
            return [by_id[node_id] for node_id in keywords.best(asked.query_str, _DEPTH)]

        ids = await self.calls.either(search_corpus, lambda: run_in_thread(search_corpus))
        hits = await self.among(asked, ids[:_DEPTH])
        if len(hits) < _DEPTH // 2:
            hits += await self.among(asked, ids[_DEPTH:])
        return hits or await self.calls.compute(search_at_hand)

    def _may_give(self, node: BaseNode) -> bool:
        if isinstance(node, IndexNode) and (node.obj or node.index_id in self.retriever.object_map):
            return False  # It stands for a nested retriever or query engine.
        return not self.retriever._doc_ids or node.ref_doc_id in self.retriever._doc_ids

    def _keywords_of_index(self) -> NodeKeywords | None:
        index = self.retriever._index
        store = self.retriever._vector_store
        if not isinstance(store, tuple(_known_stores())):
            return None
        if store.stores_text and not index._store_nodes_override:
            return _keywords_of_embedded_qdrant(store)
        ids = index.index_struct.nodes_dict
        state = len(ids), next(reversed(ids), None)
        return keywords_of_corpus(index, state, lambda: index.docstore.get_nodes(list(ids.values()), raise_error=False))


def _known_stores() -> list[Any]:
    qdrant = sys.modules.get("llama_index.vector_stores.qdrant")
    return [SimpleVectorStore, qdrant.QdrantVectorStore] if qdrant else [SimpleVectorStore]


def _applies_ids_with_filters(store: Any) -> bool:
    """The known stores do. Another, or a subclass with its own query, may apply the ids instead of the filters."""
    return any(type(store).query is known.query and type(store).aquery is known.aquery for known in _known_stores())


def _keywords_of_embedded_qdrant(store: Any) -> NodeKeywords | None:
    local: Any = getattr(store.client, "_client", None)
    if type(local).__name__ != "QdrantLocal":
        return None
    count = store.client.count(store.collection_name).count
    # Replacing a document may leave the count as it was. The list of all ids that were ever added still grows.
    ever_added = len(getattr(local.collections.get(store.collection_name), "ids_inv", ()))
    return keywords_of_corpus(store, (count, ever_added), lambda: store.get_nodes(limit=count))
