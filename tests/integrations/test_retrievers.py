import asyncio
import zlib

import pytest
from llama_index.core import Document, StorageContext, VectorStoreIndex
from llama_index.core.node_parser import HierarchicalNodeParser, SentenceWindowNodeParser, get_leaf_nodes
from llama_index.core.postprocessor import MetadataReplacementPostProcessor
from llama_index.core.retrievers import AutoMergingRetriever
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters
from llama_index.vector_stores.qdrant import QdrantVectorStore
from qdrant_client import AsyncQdrantClient, QdrantClient

from llama_index_crag import CorrectiveQueryEngine, correction_of
from tests.support.parts import BAD, GOOD, QUESTION, FixedRetriever, texts
from tests.support.responses import ask

pytestmark = pytest.mark.parametrize("streaming", [False, True])
FILLER = " ".join(f"Van number {n} leaves the depot early on every working day." for n in range(10))
TEXT = f"{BAD} {FILLER} {GOOD}"


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [True, False])
def test_a_window_does_not_bring_trimmed_text_back(mode, streaming, hidden, corrector, llm):
    parser = SentenceWindowNodeParser.from_defaults(window_size=20)
    sentence = parser.get_nodes_from_documents([Document(text=TEXT, metadata={"title": "Our vans"})])[0]
    if not hidden:
        sentence.excluded_llm_metadata_keys = []
    engine = CorrectiveQueryEngine.from_args(
        FixedRetriever([NodeWithScore(node=sentence)]),
        node_postprocessors=[MetadataReplacementPostProcessor("window")],
        corrector=corrector,
        streaming=streaming,
    )
    (evidence,) = correction_of(ask(mode, engine, QUESTION)[0]).nodes
    assert (llm.prompts[0].count(GOOD), BAD in llm.prompts[0], "title: Our vans" in llm.prompts[0]) == (1, False, True)
    assert evidence.metadata["window"][slice(*evidence.metadata["crag"]["spans"][-1])].endswith(GOOD)
    assert evidence.node.start_char_idx is None


def test_a_merged_parent_is_trimmed_and_stays_whole_in_the_store(mode, streaming, corrector, llm):
    parser = HierarchicalNodeParser.from_defaults(chunk_sizes=[512, 64], chunk_overlap=0)
    parent, *_ = tree = parser.get_nodes_from_documents([Document(text=TEXT)])
    storage = StorageContext.from_defaults()
    storage.docstore.add_documents(tree)
    leaves = VectorStoreIndex(get_leaf_nodes(tree), storage_context=storage).as_retriever(similarity_top_k=10)
    retriever = AutoMergingRetriever(leaves, storage)
    engine = CorrectiveQueryEngine.from_args(retriever, corrector=corrector, streaming=streaming)
    correction = correction_of(ask(mode, engine, QUESTION)[0])
    assert [node.metadata["crag"]["source_id"] for node in correction.nodes] == [parent.node_id]
    assert (GOOD in llm.prompts[0], BAD in llm.prompts[0]) == (True, False)
    assert storage.docstore.get_node(parent.node_id).text == TEXT


def sparse(batch):
    indices = [sorted({zlib.crc32(word.encode()) for word in text.lower().split()}) for text in batch]
    return indices, [[1.0] * len(row) for row in indices]


@pytest.mark.filterwarnings("ignore:Payload indexes")
@pytest.mark.parametrize(("shop", "evidence"), [("north", [GOOD]), ("south", [])])
def test_hybrid_qdrant_with_a_filter(mode, streaming, shop, evidence, corrector):
    client = {"client": QdrantClient(":memory:")} if mode == "sync" else {"aclient": AsyncQdrantClient(":memory:")}
    store = QdrantVectorStore("meals", enable_hybrid=True, sparse_doc_fn=sparse, sparse_query_fn=sparse, **client)
    index = VectorStoreIndex.from_vector_store(store)
    given = [TextNode(text=GOOD, metadata={"shop": "north"}), TextNode(text=BAD, metadata={"shop": "south"})]
    index.insert_nodes(given) if mode == "sync" else asyncio.run(index.ainsert_nodes(given))
    engine = CorrectiveQueryEngine.from_index(
        index,
        corrector,
        vector_store_query_mode="hybrid",
        sparse_top_k=2,
        filters=MetadataFilters(filters=[MetadataFilter(key="shop", value=shop)]),
        streaming=streaming,
    )
    correction = correction_of(ask(mode, engine, QUESTION)[0])
    assert (len(correction.grades), texts(correction), correction.refused) == (1, evidence, not evidence)
