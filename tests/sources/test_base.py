import pytest
from llama_index.core import VectorStoreIndex
from llama_index.core.schema import TextNode

from llama_index_crag.encoder.embedding import LocalEmbedding
from llama_index_crag.sources import RetrieverSource


@pytest.mark.models
def test_a_retriever_is_a_source(call):
    nodes = [TextNode(text="The dahl is vegan."), TextNode(text="Delivery is free.")]
    index = VectorStoreIndex(nodes, embed_model=LocalEmbedding())
    source = RetrieverSource(index.as_retriever(similarity_top_k=1), name="archive")
    assert source.name == "archive"
    assert [node.text for node in call(source, "search", "cost of shipping")] == ["Delivery is free."]
    with pytest.raises(TypeError, match="as_retriever"):
        RetrieverSource(index)
