"""The base classes of fallback sources, and the sources that wrap a function or a retriever."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import BaseNode, NodeWithScore, QueryBundle, TextNode

from llama_index_crag.runtime.calls import AWAITING, BLOCKING, Calls, call_users_function, run_blocking, run_in_thread
from llama_index_crag.runtime.llm_caller import LLMCaller
from llama_index_crag.runtime.secrets import CopiedShallowly


class Source(ABC):
    """Somewhere to search when the retrieved nodes fall short. Subclass it and write `search`, nothing more.

    Name it in `fallback`. It is sent only a query, of at most 400 characters. For a timeout, retries or a cache, wrap
    it in a `GuardedSource`.
    """

    external: bool = True
    """Whether a third party runs it, so that queries are redacted and results are quoted as web text."""
    retry: bool = False
    """Whether it searches what the question itself was already put to, so that it needs other wording."""
    condenser: LLMCaller | None = None
    """An LLM that condenses its results, set by `condense_with`. A change such as a lost "not" may go unnoticed."""
    _default_name = ""

    @property
    def name(self) -> str:
        """The `origin` of this source's evidence. The class's name, unless a subclass or an instance sets another."""
        return str(vars(self).get("name", self._default_name or type(self).__name__))

    @name.setter
    def name(self, name: str) -> None:
        vars(self)["name"] = name

    @abstractmethod
    def search(self, query: str) -> list[NodeWithScore]:
        """What the query finds, with any `title` and `url` in the metadata. An exception is recorded, not raised."""

    async def asearch(self, query: str) -> list[NodeWithScore]:
        """`search` for async callers; by default it runs in a thread."""
        return await run_in_thread(lambda: self.search(query))


class TwoModeSource(Source):
    """A source that writes `search_with` once, for sync and async callers alike."""

    @abstractmethod
    async def search_with(self, calls: Calls, query: str) -> list[NodeWithScore]:
        """`search`, reaching outside only through `calls`."""

    def search(self, query: str) -> list[NodeWithScore]:
        return run_blocking(self.search_with(BLOCKING, query))

    async def asearch(self, query: str) -> list[NodeWithScore]:
        return await self.search_with(AWAITING, query)


class FunctionSource(TwoModeSource):
    """Searches by calling a function of yours. A plain function given as `fallback` is wrapped in this class.

    Args:
        function: A sync or async function from the query to nodes, strings, or dicts of `"text"` and metadata.
        name: The `origin` of its evidence. The default is the function's name.
        external: Whether it calls a third party, so that queries are redacted and results are quoted as web text.
    """

    def __init__(self, function: Callable[[str], Any], name: str | None = None, *, external: bool = True) -> None:
        self.function = function
        self.external = external
        self._default_name = getattr(function, "__name__", "function").strip("<>")
        if name:
            self.name = name

    async def search_with(self, calls: Calls, query: str) -> list[NodeWithScore]:
        def call_and_read(query: str) -> Any:
            # A generator does its work as it is read, so it is read on the function's thread too.
            found = self.function(query)
            return found if inspect.isawaitable(found) else _as_nodes(found)

        function = self.function if inspect.iscoroutinefunction(self.function) else call_and_read
        return _as_nodes(await call_users_function(calls, function, query))


class RetrieverSource(CopiedShallowly, TwoModeSource):
    """Searches a second index, such as an archive. A retriever given as `fallback` is wrapped in this class.

    Args:
        retriever: Any LlamaIndex retriever, such as `index.as_retriever()`.
        name: The `origin` of its evidence. The default is `"retriever"`.
        external: Whether a third party runs it, so that queries are redacted and results are quoted as web text.
        retry: Whether the question was already put to this retriever, so that it must be asked in other words.
        postprocessors: Node postprocessors to run on its results. Give it every one that restricts access.
    """

    _default_name = "retriever"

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
            raise TypeError(f"retriever must be one such as index.as_retriever(); got {type(retriever).__name__}.")
        self.retriever = retriever
        self.postprocessors = tuple(postprocessors)
        self.external = external
        self.retry = retry
        if name:
            self.name = name

    async def search_with(self, calls: Calls, query: str) -> list[NodeWithScore]:
        bundle = QueryBundle(query)
        nodes = await calls.either(self.retriever.retrieve, self.retriever.aretrieve, bundle)
        for step in self.postprocessors:
            nodes = await calls.either(step.postprocess_nodes, step.apostprocess_nodes, nodes, bundle)
        return nodes

    async def asearch(self, query: str) -> list[NodeWithScore]:
        if type(self.retriever)._aretrieve is BaseRetriever._aretrieve:  # The inherited one blocks the loop.
            return await run_in_thread(lambda: self.search(query))
        return await super().asearch(query)

    def __getstate__(self) -> object:
        raise TypeError("A RetrieverSource is not pickled, as its retriever may hold keys. Build it in each worker.")


def _as_nodes(found: Any) -> list[NodeWithScore]:
    items = [found] if isinstance(found, str | Mapping) else found or ()
    return [_as_node(item) for item in items]


def _as_node(item: object) -> NodeWithScore:
    if isinstance(item, str):
        item = TextNode(text=item)
    elif isinstance(item, Mapping) and isinstance(item.get("text"), str):
        item = TextNode(text=item["text"], metadata={key: value for key, value in item.items() if key != "text"})
    if isinstance(item, BaseNode):
        return NodeWithScore(node=item)
    if not isinstance(item, NodeWithScore):
        got = type(item).__name__
        if isinstance(item, Mapping):
            got = f"a dict with the keys {list(item)[:10]}. Put each passage, as a string, under 'text'"
        raise TypeError(f"A search function returns nodes, strings, or dicts with 'text'; got {got}.")
    return item
