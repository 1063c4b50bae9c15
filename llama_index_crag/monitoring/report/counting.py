"""Counting any number of distinct texts in bounded memory."""

import heapq
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

_DETAILS = 5


@dataclass(slots=True)
class Counted:
    text: str
    weight: int = 0
    """How many occurrences this stands for: its own, and those of the rare texts that it displaced."""
    seen: int = 0
    marked: int = 0
    details: dict[str, int] = field(default_factory=dict)

    @property
    def marked_weight(self) -> float:
        return self.weight * self.marked / self.seen


class Counts:
    """Exact up to `capacity` distinct keys, and then a weighted sample that keeps the frequent ones.

    The two lightest entries merge into one of them, drawn in proportion to weight. So the sum over any group of keys,
    such as a topic of many questions that were each asked once, stays right on average.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.entries: dict[str, Counted] = {}
        self.sampled = False
        self._random = random.Random(0)

    def add(self, key: str, text: str, marked: bool, details: Iterable[str]) -> None:
        if (entry := self.entries.get(key)) is None:
            if len(self.entries) >= 2 * self.capacity:
                self.shrink(self.capacity)
            entry = self.entries[key] = Counted(text)
        entry.weight += 1
        entry.seen += 1
        entry.marked += marked
        for detail in details:
            if detail not in entry.details and len(entry.details) >= _DETAILS:
                del entry.details[Counter(entry.details).most_common()[-1][0]]
            entry.details[detail] = entry.details.get(detail, 0) + 1

    def shrink(self, size: int) -> None:
        if len(self.entries) <= size:
            return
        self.sampled = True
        heap = [(entry.weight, place, key) for place, (key, entry) in enumerate(self.entries.items())]
        heapq.heapify(heap)
        while len(heap) > size:
            kept, lost = heapq.heappop(heap), heap[0]
            weight = kept[0] + lost[0]
            if self._random.random() * weight >= kept[0]:
                kept, lost = lost, kept
            heapq.heapreplace(heap, (weight, kept[1], kept[2]))
            self.entries[kept[2]].weight = weight
            del self.entries[lost[2]]
