"""Guards for any source."""

from llama_index.core.schema import NodeWithScore

from llama_index_crag.calls import Calls
from llama_index_crag.sources.base import Source
from llama_index_crag.sources.guard.guarded import Guarded
from llama_index_crag.sources.guard.options import Guard


class GuardedSource(Guarded):
    """Gives `source` a timeout, retries and a breaker; a cache only with `Guard(cache_ttl=...)`.

    A sync search runs on a thread of its own. Sources that share a store are told apart by their names.
    """

    default_cache_ttl = 0.0

    def __init__(self, source: Source, timeout: float = 10.0, guard: Guard | None = None) -> None:
        if not isinstance(source, Source):
            raise TypeError(f"source must be a Source, such as RetrieverSource(...); got {type(source).__name__}.")
        if isinstance(source, Guarded):
            raise ValueError(f"{source.name} is guarded already, and retries would multiply. Give it guard= instead.")
        super().__init__(source.name, timeout, guard)
        self.source = source
        self.external, self.retry, self.condenser = source.external, source.retry, source.condenser

    @property
    def identity(self) -> object:
        return type(self.source).__qualname__

    async def fetch(self, calls: Calls, query: str, timeout: float) -> list[NodeWithScore]:
        return await calls.either(self.source.search, self.source.asearch, query)

    def __repr__(self) -> str:
        return f"GuardedSource({self.name!r}, timeout={self.timeout})"
