"""Where caches, breakers and budgets keep their state."""

from llama_index_crag.stores.base import Store, StoreError
from llama_index_crag.stores.memory import MemoryStore
from llama_index_crag.stores.redis import RedisStore
from llama_index_crag.stores.sqlite import SQLiteStore

__all__ = ["MemoryStore", "RedisStore", "SQLiteStore", "Store", "StoreError"]
