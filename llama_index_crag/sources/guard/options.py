"""`Guard`."""

import time
from dataclasses import dataclass, field

from llama_index_crag.sources.guard.budget import Budget
from llama_index_crag.stores.base import Clock, Store
from llama_index_crag.stores.settings import check_count, check_seconds


@dataclass(frozen=True, kw_only=True)
class Guard:
    """How a source is guarded. Times are in seconds."""

    attempts: int = 3
    backoff: float = 0.25
    """The longest wait before the second attempt; it doubles with each further one."""
    cache_ttl: float | None = None
    """0 turns the cache off. None means an hour for the built-in sources, and no cache for `GuardedSource`."""
    cache_size: int = 256
    """Searches kept in the private store. A `store` has its own `max_entries`."""
    breaker_threshold: int | None = 5
    """Failed searches in a row that open the breaker. None turns it off."""
    breaker_cooldown: float = 30.0
    budget: Budget | None = None
    store: Store | None = None
    """By default each source has a `MemoryStore` of its own."""
    clock: Clock = field(default=time.time, repr=False)
    """Tells the budget's day, and the time of the private store."""

    def __post_init__(self) -> None:
        check_count("attempts", self.attempts)
        check_count("cache_size", self.cache_size)
        check_seconds("backoff", self.backoff, zero=True)
        check_seconds("breaker_cooldown", self.breaker_cooldown)
        if self.cache_ttl is not None:
            check_seconds("cache_ttl", self.cache_ttl, zero=True)
        if self.breaker_threshold is not None:
            check_count("breaker_threshold", self.breaker_threshold)
        if not isinstance(self.budget, Budget | None):
            raise TypeError(f"budget must be a Budget, such as Budget(searches=1000); got {self.budget!r}.")
        if not isinstance(self.store, Store | None):
            raise TypeError(f"store must be a Store, such as RedisStore(url); got {type(self.store).__name__}.")
