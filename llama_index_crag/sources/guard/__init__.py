"""A timeout, retries, a cache, a breaker and a budget around a source."""

from llama_index_crag.sources.guard.budget import Budget
from llama_index_crag.sources.guard.guarded import Guarded
from llama_index_crag.sources.guard.options import Guard
from llama_index_crag.sources.guard.wrapper import GuardedSource

__all__ = ["Budget", "Guard", "Guarded", "GuardedSource"]
