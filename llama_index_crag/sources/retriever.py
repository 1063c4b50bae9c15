"""Any LlamaIndex retriever as a fallback."""

from collections.abc import Sequence

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import NodeWithScore, QueryBundle

from llama_index_crag import threads
from llama_index_crag.calls import AWAITING, BLOCKING, Calls, finish
from llama_index_crag.sources.base import Source


class RetrieverSource(Source):
    """Searches a second index, such as an archive. Async callers need what the retriever's `aretrieve` needs.

    Args:
        name: the `origin` of its evidence; by default "retriever".
        external: whether a third party runs it, so that queries are redacted and results quoted as web text.
        retry: it is the retriever that the question was already put to, so it is asked in other words.
        postprocessors: run on its results, as access filters must be.
    """

    def __init__(
        self,
        retriever: BaseRetriever,
        name: str | None = None,
        *,
        external: bool = False,
        retry: bool = False,
        postprocessors: Sequence[BaseNodePostprocessor] = (),
    ) -> None:
        if not isinstance(retriever, BaseRetriever):
            raise TypeError(f"RetrieverSource takes a retriever, such as index.as_retriever(); got {type(retriever)}.")
        self.retriever, self.postprocessors = retriever, tuple(postprocessors)
        self.external, self.retry = external, retry
        if name:
            self.name = name

    @property
    def _default_name(self) -> str:
        return "retriever"

    def search(self, query: str) -> list[NodeWithScore]:
        return finish(self._search(BLOCKING, QueryBundle(query)))

    async def asearch(self, query: str) -> list[NodeWithScore]:
        if type(self.retriever)._aretrieve is BaseRetriever._aretrieve:  # The inherited one blocks the loop.
            return await threads.run(lambda: self.search(query))
        return await self._search(AWAITING, QueryBundle(query))

    def __getstate__(self) -> object:
        raise TypeError("A RetrieverSource is not pickled, as its retriever may hold keys. Build it in each worker.")

    def __deepcopy__(self, memo: object) -> "RetrieverSource":
        return self.__copy__()

    def __copy__(self) -> "RetrieverSource":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    async def _search(self, calls: Calls, query: QueryBundle) -> list[NodeWithScore]:
        nodes = await calls.either(self.retriever.retrieve, self.retriever.aretrieve, query)
        for step in self.postprocessors:
            nodes = await calls.either(step.postprocess_nodes, step.apostprocess_nodes, nodes, query)
        return nodes
