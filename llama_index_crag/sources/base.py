"""What every fallback source is."""

from abc import ABC, abstractmethod

from llama_index.core.schema import NodeWithScore

from llama_index_crag import threads
from llama_index_crag.llm import LLMCaller


class Source(ABC):
    """Somewhere to search when the retrieved nodes fall short. Subclass it and write `search`, nothing more."""

    external: bool = True
    """Whether a third party runs it. Queries to it are then redacted, and its text is marked as quoted web text."""
    retry: bool = False
    """Whether it searches what the question itself was already put to, so that it needs other wording."""
    condenser: LLMCaller | None = None
    """An LLM that condenses the kept strips of its results, which are then marked as not verbatim."""

    @property
    def name(self) -> str:
        """The `origin` of this source's evidence. The class's name, unless a subclass or an instance sets another."""
        return str(vars(self).get("name", self._default_name))

    @name.setter
    def name(self, name: str) -> None:
        vars(self)["name"] = name

    @property
    def _default_name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def search(self, query: str) -> list[NodeWithScore]:
        """Return what the query finds, with `title` and `url` in each node's metadata where known.

        An exception is recorded in the correction and never reaches the user's query.
        """

    async def asearch(self, query: str) -> list[NodeWithScore]:
        """`search` for async callers; by default it runs in a thread."""
        return await threads.run(lambda: self.search(query))
