"""Guards for any source."""

from llama_index.core.schema import NodeWithScore

from llama_index_crag.calls import Calls
from llama_index_crag.sources.base import Source
from llama_index_crag.sources.guard.guarded import Guarded
from llama_index_crag.sources.guard.options import Guard


class GuardedSource(Guarded):
    """Gives `source` a timeout, retries and a breaker; a cache only with `Guard(cache_ttl=...)`.

    A sync search runs on a thread of its own. A store tells sources apart by name, so one cached there needs a name.
    """

    default_cache_ttl = 0.0

    def __init__(self, source: Source, timeout: float = 10.0, guard: Guard | None = None) -> None:
        if not isinstance(source, Source):
            raise TypeError(f"source must be a Source, such as RetrieverSource(...); got {type(source).__name__}.")
        if isinstance(source, Guarded):
            raise ValueError(f"{source.name} is guarded already, and retries would multiply. Give it guard= instead.")
        super().__init__(source.name, timeout, guard)
        named = "name" in vars(source) or type(source).name is not Source.name
        if self.guard.store is not None and self.guard.cache_ttl and not named:
            raise ValueError(
                f"A store keys its cache by name, so any other source with the default name {source.name!r} would be "
                "served this one's results. Give it a name that no other has, the same in every worker, as in "
                "source.name = 'archive'."
            )
        self.source = source
        self.external, self.retry, self.condenser = source.external, source.retry, source.condenser

    @property
    def identity(self) -> object:
        return type(self.source).__qualname__

    async def fetch(self, calls: Calls, query: str, timeout: float) -> list[NodeWithScore]:
        return await calls.either(self.source.search, self.source.asearch, query)

    def __repr__(self) -> str:
        return f"GuardedSource({self.name!r}, timeout={self.timeout})"
