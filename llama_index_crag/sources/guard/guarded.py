"""The base of sources that guard themselves."""

from abc import abstractmethod
from typing import Any, Self

from llama_index.core.schema import NodeWithScore
from pydantic import SecretStr

from llama_index_crag.calls import AWAITING, BLOCKING, Calls, finish
from llama_index_crag.sources.base import Source
from llama_index_crag.sources.guard.flights import Flights
from llama_index_crag.sources.guard.options import Guard
from llama_index_crag.sources.guard.search import Search
from llama_index_crag.stores import MemoryStore
from llama_index_crag.stores.settings import check_seconds


class Guarded(Source):
    """Subclass it and write `fetch`. `timeout` bounds one whole search, with its retries and waits, in seconds.

    A copy shares the cache, breaker and budget. A pickle holds no state, and None for each `SecretStr` attribute.
    """

    default_cache_ttl: float = 3600.0

    def __init__(self, name: str, timeout: float = 10.0, guard: Guard | None = None) -> None:
        check_seconds("timeout", timeout)
        if not isinstance(guard, Guard | None):
            raise TypeError(f"guard must be a Guard, such as Guard(attempts=2); got {type(guard).__name__}.")
        self.name = name
        self.timeout = timeout
        self.guard = guard or Guard()
        self._private = MemoryStore(self.guard.cache_size, clock=self.guard.clock)
        self._flights = Flights()

    @property
    def identity(self) -> object:
        """What keys the cache besides the name and the query, as JSON-like values: options and address, never a key."""
        return type(self).__qualname__

    @property
    def cost(self) -> float:
        """The credits that one search reserves."""
        return 1

    @property
    def shared(self) -> bool:
        """Whether one tenant's results may be served to another."""
        return False

    @abstractmethod
    async def fetch(self, calls: Calls, query: str, timeout: float) -> list[NodeWithScore]:
        """One attempt, which awaits only through `calls`. A `SearchError` that is `transient` is tried again.

        A sync caller stops waiting after `timeout` seconds, but only `fetch` itself can stop the work.
        """

    def search(self, query: str) -> list[NodeWithScore]:
        return finish(Search(BLOCKING, self, query, self._private).run(self._flights))

    async def asearch(self, query: str) -> list[NodeWithScore]:
        return await Search(AWAITING, self, query, self._private).run(self._flights)

    def __getstate__(self) -> dict[str, Any]:
        return {name: None if isinstance(value, SecretStr) else value for name, value in vars(self).items()}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()
