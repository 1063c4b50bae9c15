"""A circuit breaker whose state is in a store."""

from dataclasses import dataclass
from typing import Literal

from llama_index_crag.stores import Store

State = Literal["closed", "open", "half-open"]
_MEMORY = 86_400
"""Seconds after which a run of failures is forgotten."""


@dataclass(frozen=True)
class Breaker:
    store: Store
    key: str
    threshold: int
    cooldown: float

    def enter(self, timeout: float) -> State:
        """One caller gets "half-open", and is the probe. If it dies, another takes over after `timeout` seconds."""
        failures = self.store.get(f"{self.key}:failures") or ""
        if not failures.isdecimal() or int(failures) < self.threshold:
            return "closed"
        if self.store.get(f"{self.key}:open") or not self.store.add(f"{self.key}:probe", "1", timeout):
            return "open"
        return "half-open"

    def leave(self, entered: State, succeeded: bool | None) -> State:
        """The state after a search. None is a search that says nothing of the source, such as a cancelled one."""
        state = entered
        if succeeded:
            self.store.delete(f"{self.key}:failures")
            state = "closed"
        elif succeeded is not None:
            failures = self.store.increment(f"{self.key}:failures", 1, _MEMORY + self.cooldown) or 0
            if failures >= self.threshold:
                self.store.set(f"{self.key}:open", "1", self.cooldown)
                state = "open"
        if entered == "half-open":
            self.store.delete(f"{self.key}:probe")
        return state
