"""Any plain function as a fallback."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from llama_index.core.schema import BaseNode, NodeWithScore, TextNode

from llama_index_crag import threads
from llama_index_crag.calls import BLOCKING, finish
from llama_index_crag.sources.base import Source


class FunctionSource(Source):
    """`function(query)`, sync or async, returns a list of nodes, strings, or dicts with `text` and any metadata.

    It is taken to call a third party unless `external` is false.
    """

    def __init__(self, function: Callable[[str], Any], name: str | None = None, *, external: bool = True) -> None:
        self.function, self.external = function, external
        if name:
            self.name = name

    @property
    def _default_name(self) -> str:
        return getattr(self.function, "__name__", "function").strip("<>")

    def search(self, query: str) -> list[NodeWithScore]:
        found = self.function(query)
        if inspect.iscoroutine(found):
            coroutine = found  # On a thread of its own, since this one may already run a loop.
            found = threads.start(lambda: asyncio.run(coroutine)).result()
        return _nodes(found)

    async def asearch(self, query: str) -> list[NodeWithScore]:
        def call() -> Any:
            # A generator does its work as it is read, so it is read on the thread too.
            found = self.function(query)
            return found if inspect.isawaitable(found) else _nodes(found)

        is_async = inspect.iscoroutinefunction(self.function)
        found = call() if is_async else await threads.run(lambda: finish(BLOCKING.compute(call)))
        return _nodes(await found if inspect.isawaitable(found) else found)


def _nodes(found: Any) -> list[NodeWithScore]:
    return [_node(item) for item in ([found] if isinstance(found, str | Mapping) else found or ())]


def _node(item: object) -> NodeWithScore:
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
