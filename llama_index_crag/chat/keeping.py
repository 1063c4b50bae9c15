"""Keeping each conversation's facts in a store."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from llama_index_crag.calls import Calls
from llama_index_crag.chat.facts import Fact, State
from llama_index_crag.codec import from_plain, to_plain
from llama_index_crag.stores.base import Clock, Store, digest, use
from llama_index_crag.stores.memory import MemoryStore
from llama_index_crag.stores.settings import check_count, check_seconds
from llama_index_crag.tenancy import current_tenant

FORMAT = 1
_WAIT = 2.0


@dataclass(frozen=True)
class FactKeeper:
    """Where facts are kept. One keeper may serve any number of conversations.

    A fact is unverified `ttl` seconds after evidence last held it. A conversation keeps its newest `max_facts`, and is
    forgotten `forget_after` seconds after its last one. The methods fail with `StoreError`.
    """

    store: Store = field(default_factory=MemoryStore)
    ttl: float = 3600
    max_facts: int = 100
    forget_after: float = 7 * 86400
    clock: Clock = field(default=time.time, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.store, Store):
            raise TypeError(f"store takes a Store, such as SQLiteStore(path); got {type(self.store).__name__}.")
        check_seconds("ttl", self.ttl)
        check_seconds("forget_after", self.forget_after)
        check_count("max_facts", self.max_facts)

    def key(self, conversation: str) -> str:
        """For the current tenant."""
        return f"facts:{FORMAT}:{digest(current_tenant(), conversation)}"

    async def load(self, calls: Calls, key: str) -> list[Fact]:
        facts = decode(await use(calls, self.store, lambda: self.store.get(key), _WAIT))
        oldest = self.clock() - self.ttl
        return [fact if fact.time > oldest else replace(fact, state=State.UNVERIFIED) for fact in facts]

    async def save(self, calls: Calls, key: str, facts: Sequence[Fact]) -> None:
        entry = encode(sorted(facts, key=lambda fact: fact.time)[-self.max_facts :])
        await use(calls, self.store, lambda: self.store.set(key, entry, self.forget_after, evictable=True), _WAIT)


def encode(facts: Sequence[Fact]) -> str:
    return json.dumps({"format": FORMAT, "facts": to_plain(list(facts))})


def decode(entry: str | None) -> list[Fact]:
    """A damaged entry, or one of another format, holds no facts."""
    try:
        data = json.loads(entry or "")
        facts = [from_plain(Fact, fact) for fact in data["facts"]] if data["format"] == FORMAT else []
        return [replace(f, text=str(f.text), source=str(f.source), time=float(f.time)) for f in facts]
    except (ValueError, TypeError, KeyError):
        return []
