"""Any LlamaIndex retriever as a fallback."""

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.schema import NodeWithScore

from llama_index_crag.sources.base import Source


class RetrieverSource(Source):
    """Searches a second index, such as an archive. Async callers need a store with an async client, as they would
    to use the retriever directly."""

    def __init__(self, retriever: BaseRetriever, name: str = "retriever") -> None:
        if not isinstance(retriever, BaseRetriever):
            raise TypeError(f"RetrieverSource takes a retriever, such as index.as_retriever(); got {type(retriever)}.")
        self.retriever = retriever
        self.name = name

    def search(self, query: str) -> list[NodeWithScore]:
        return self.retriever.retrieve(query)

    async def asearch(self, query: str) -> list[NodeWithScore]:
        return await self.retriever.aretrieve(query)
