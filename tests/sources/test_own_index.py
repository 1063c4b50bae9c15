"""What a deeper look finds in the user's index, and that it finds nothing which their retriever could not give."""

import asyncio
import threading
from dataclasses import dataclass

import pytest
from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.postprocessor import SimilarityPostprocessor
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.retrievers import BaseRetriever, VectorIndexRetriever
from llama_index.core.schema import IndexNode, NodeWithScore, QueryBundle, TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters, SimpleVectorStore
from llama_index.vector_stores.qdrant import QdrantVectorStore
from qdrant_client import QdrantClient
from qdrant_client.models import FieldCondition, Filter, MatchValue

from llama_index_crag import CorrectivePostprocessor, CorrectiveQueryEngine
from llama_index_crag.monitoring import Monitor
from llama_index_crag.sources import keywords
from tests.sources.indexes import (
    ANSWER,
    GAP_QUERY,
    QUESTION,
    ROUTES,
    TwoQueryEmbedding,
    chunk,
    corpus,
    honest,
    index_of,
    query,
    retriever_of,
)
from tests.support.llms import ScriptedLLM
from tests.support.nodes import nodes
from tests.support.parts import WEAK, FixedRetriever, WordGrader

pytestmark = pytest.mark.usefixtures("patient")
stores = pytest.mark.parametrize("store", ["default", "qdrant"])
OURS = MetadataFilters(filters=[MetadataFilter(key="owner", value="ours")])


class AccessControl(BaseNodePostprocessor):
    def _postprocess_nodes(self, nodes, query_bundle=None):
        return [node for node in nodes if node.metadata["owner"] == getattr(query_bundle, "user", "ours")]


@pytest.mark.slow
@stores
@pytest.mark.parametrize("route", ROUTES)
def test_a_missed_answer_is_found(mode, store, route):
    retriever = retriever_of(index_of(corpus(route), store))
    found = query(mode, retriever)
    assert (found.text, found.correction.outcome) == ("Sesame.", "answered_from_documents")
    assert found.sources[-1].endswith(ANSWER) and found.correction.warnings == ()
    assert [look.query for look in found.correction.looks] == ["", GAP_QUERY][: len(found.prompts)]
    assert len(found.prompts) == (2 if route == "gap query" else 1)
    assert (retriever.similarity_top_k, retriever._node_ids) == (2, None)


@stores
def test_an_answer_to_which_no_route_leads_is_not_found(mode, store):
    missed = query(mode, retriever_of(index_of(corpus("none"), store)))
    assert (missed.text, len(missed.prompts), len(missed.correction.looks)) == ("I could not find it.", 1, 2)


RESTRICTIONS = {
    "filters": lambda ours: {"filters": OURS},
    "node_ids": lambda ours: {"node_ids": [each.node_id for each in ours]},
    "doc_ids": lambda ours: {"doc_ids": ["ours"]},
    "postprocessor": lambda ours: {},
    "qdrant_filters": lambda ours: {
        "vector_store_kwargs": {
            "qdrant_filters": Filter(must=[FieldCondition(key="owner", match=MatchValue(value="ours"))])
        }
    },
}


@pytest.mark.slow
@stores
@pytest.mark.parametrize("route", ["best vector", *ROUTES])
def test_another_tenants_node_is_never_shown(mode, store, route):
    *ours, theirs = chunks = corpus(route, owner="theirs")
    index = index_of(chunks, store)
    assert query(mode, retriever_of(index)).text == "Sesame."
    for name, options in RESTRICTIONS.items():
        # The default store has no filters of Qdrant's, and ignores doc_ids even in the first retrieval.
        if store == "default" and (name == "qdrant_filters" or (name, route) == ("doc_ids", "best vector")):
            continue
        grader, records = WordGrader(), []
        corrector = CorrectivePostprocessor(grader, monitor=Monitor(records.append, text=True))
        steps = [AccessControl()] * (name == "postprocessor")
        seen = query(mode, retriever_of(index, **options(ours)), corrector, node_postprocessors=steps)
        correction = seen.correction
        assert [look.outcome for look in correction.looks] == ["irrelevant"] * 2, name
        everything = [seen.prompts, seen.sources, grader.calls, records, correction.to_dict(), correction.originals]
        assert "sesame" not in str(everything), name
        assert theirs.node_id not in {grade.source_id for grade in correction.all_grades}, name


@pytest.mark.slow
@stores
@pytest.mark.parametrize("name", ["filters", "node_ids", "doc_ids"])
def test_another_tenants_keyword_hits_do_not_crowd_out_ours(mode, store, name):
    ours = corpus("part number")
    index = index_of([*(chunk(f"XK-4471 XK-4471 {n}", owner="theirs") for n in range(25)), *ours], store)
    assert query(mode, retriever_of(index, **RESTRICTIONS[name](ours))).text == "Sesame."


@pytest.mark.parametrize(("user", "text"), [("ours", "Sesame."), ("theirs", "I could not find it.")])
def test_a_postprocessor_learns_who_asks_the_gap_query(mode, user, text):
    @dataclass
    class Signed(QueryBundle):
        user: str = ""

    index = index_of([chunk("Their dahl is mild.", 0.95, owner="theirs"), *corpus("gap query")])
    asked = Signed(QUESTION, user=user)
    assert query(mode, retriever_of(index), question=asked, node_postprocessors=[AccessControl()]).text == text


@pytest.mark.parametrize("route", ["further down", "gap query", "part number", "next chunk"])
@pytest.mark.parametrize("kind", ["subclass", "custom"])
def test_any_other_retriever_is_only_asked_again_with_the_gap_query(mode, kind, route):
    index, asked = index_of(corpus(route)), []

    class Recording:
        def _retrieve(self, query_bundle):
            asked.append(query_bundle.query_str)
            return retriever_of(index).retrieve(query_bundle)

        async def _aretrieve(self, query_bundle):
            return self._retrieve(query_bundle)

    class Subclass(Recording, VectorIndexRetriever): ...

    class Custom(Recording, BaseRetriever): ...

    seen = query(mode, Subclass(index) if kind == "subclass" else Custom())
    assert (asked, seen.text == "Sesame.") == ([QUESTION, GAP_QUERY], route == "gap query")


@pytest.mark.parametrize("route", ["part number", "next chunk"])
def test_an_unknown_store_is_not_trusted_to_apply_filters_beside_ids(mode, route):
    class IdsFirst(SimpleVectorStore):
        def query(self, query, **options):
            query.filters = None if query.node_ids else query.filters
            return super().query(query, **options)

    context = StorageContext.from_defaults(vector_store=IdsFirst())
    index = VectorStoreIndex(corpus(route, owner="theirs"), storage_context=context, embed_model=TwoQueryEmbedding())
    seen = query(mode, retriever_of(index, filters=OURS))
    assert seen.correction.looks[0].grades and "sesame" not in str(seen.prompts)


def test_a_node_that_stands_for_another_retriever_is_no_candidate(mode):
    pointer = IndexNode(text=ANSWER, index_id="other", embedding=chunk("", 0.595).embedding)
    retriever = retriever_of(index_of([*corpus("none"), pointer]), object_map={"other": FixedRetriever(nodes(ANSWER))})
    assert "sesame" not in str(query(mode, retriever).prompts)


@stores
def test_each_query_is_embedded_once(mode, store):
    index = index_of(corpus("gap query"), store)
    query(mode, retriever_of(index))
    assert index._embed_model.queries == [QUESTION, GAP_QUERY]


@stores
def test_the_keyword_index_is_built_once_and_follows_changes(mode, store, monkeypatch):
    *others, wanted = corpus("part number")
    index, builds, build = index_of(others, store), [], keywords._Corpus._build
    monkeypatch.setattr(keywords._Corpus, "_build", lambda self, load: builds.append(build(self, load)))

    def finds():
        seen = query(mode, retriever_of(index))
        assert seen.correction.warnings == () and seen.sources[0] == WEAK
        return seen.text == "Sesame."

    assert (finds(), finds(), len(builds)) == (False, False, 1)
    index.insert_nodes([wanted])
    assert (finds(), finds(), len(builds)) == (True, True, 2)
    index.delete_nodes([wanted.node_id])
    assert not finds()


@pytest.mark.slow
@stores
def test_the_keyword_index_follows_a_document_that_is_replaced_by_one_as_long(mode, store):
    *others, wanted = corpus("part number", owner="sheet")
    index = index_of([*others, chunk("The sheet is being written.", owner="sheet")], store)
    assert query(mode, retriever_of(index)).text != "Sesame."
    index.delete_ref_doc("sheet", delete_from_docstore=True)
    index.insert_nodes([wanted])
    assert query(mode, retriever_of(index)).text == "Sesame."


def test_a_stream_is_filtered_for_the_user_who_asked_and_not_for_the_next():
    class ByThread(BaseNodePostprocessor):
        def _postprocess_nodes(self, nodes, query_bundle=None):
            return [node for node in nodes if node.metadata["owner"] in ("ours", request.user)]

    request, retriever = threading.local(), retriever_of(index_of(corpus("gap query", owner="boss")))
    options = {"node_postprocessors": [ByThread()], "corrector": CorrectivePostprocessor(WordGrader())}
    engine = CorrectiveQueryEngine.from_args(retriever, ScriptedLLM(honest), streaming=True, **options)
    request.user = "intern"
    interns = engine.query(QUESTION)
    request.user = "boss"
    assert (str(interns), str(engine.query(QUESTION))) == ("I could not find it.", "Sesame.")


def test_an_async_query_leaves_the_callers_bundle_without_an_embedding():
    bundle, corrector = QueryBundle(QUESTION), CorrectivePostprocessor(WordGrader())
    engine = CorrectiveQueryEngine.from_args(retriever_of(index_of(corpus())), ScriptedLLM(honest), corrector=corrector)
    assert (str(asyncio.run(engine.aquery(bundle))), bundle.embedding) == ("Sesame.", None)


@pytest.mark.parametrize(("cut_off", "is_found"), [(0.0, True), (0.4, False)])
def test_a_keyword_hit_keeps_its_low_hybrid_score(cut_off, is_found):
    def sparse(texts):
        return [[1]] * len(texts), [[1 / len(text)] for text in texts]

    options = {"sparse_doc_fn": sparse, "sparse_query_fn": sparse, "index_doc_id": False}
    store = QdrantVectorStore("menu", client=QdrantClient(":memory:"), enable_hybrid=True, **options)
    chunks = corpus("part number", answer=f"{ANSWER} This text is longer than all the others.")
    chunks.append(chunk("XK-4471 is named in this even longer text, which has nothing of any use to say.", -0.1))
    context = StorageContext.from_defaults(vector_store=store)
    index = VectorStoreIndex(chunks, storage_context=context, embed_model=TwoQueryEmbedding())
    retriever = retriever_of(index, vector_store_query_mode="hybrid")
    seen = query("sync", retriever, node_postprocessors=[SimilarityPostprocessor(similarity_cutoff=cut_off)])
    assert (ANSWER in str(seen.prompts)) is is_found


def test_a_computed_result_is_shown_with_the_query_that_gave_it(mode):
    class Sums(BaseRetriever):
        def _retrieve(self, query_bundle):
            return [
                NodeWithScore(node=TextNode(text="sesame: 3" if query_bundle.query_str == GAP_QUERY else "dahl: 7"))
            ]

    assert f"found_for: {GAP_QUERY}\n\nsesame: 3" in query(mode, Sums()).prompts[1]
