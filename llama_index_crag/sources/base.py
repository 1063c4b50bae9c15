"""What every fallback source is."""

import asyncio
from abc import ABC, abstractmethod

from llama_index.core.schema import NodeWithScore


class Source(ABC):
    """Somewhere to search when the retrieved nodes fall short. Subclass it and write `search`, nothing more."""

    external: bool = True
    """Whether a third party runs it. Its text is then marked as quoted web text in the prompt."""

    @property
    def name(self) -> str:
        """The `origin` of this source's evidence. The class's name, unless a subclass or an instance sets another."""
        return str(vars(self).get("name", type(self).__name__))

    @name.setter
    def name(self, name: str) -> None:
        vars(self)["name"] = name

    @abstractmethod
    def search(self, query: str) -> list[NodeWithScore]:
        """Return what the query finds, with `title` and `url` in each node's metadata where known.

        An exception is recorded in the correction and never reaches the user's query.
        """

    async def asearch(self, query: str) -> list[NodeWithScore]:
        """`search` for async callers; by default it runs in a thread."""
        return await asyncio.to_thread(self.search, query)
