"""Keeping another grader's grades in a store, so that a repeated question costs nothing."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from llama_index.core.schema import NodeWithScore
from pydantic import TypeAdapter

from llama_index_crag.graders.base import Grade, Grader, Pair, WrappingGrader, ask_many
from llama_index_crag.runtime.calls import Calls
from llama_index_crag.runtime.nodes import has_image, image_identity, text_of, title_of
from llama_index_crag.runtime.options import Seconds, checked
from llama_index_crag.runtime.scope import Spending, current_tenant, spend, time_left
from llama_index_crag.stores import MemoryStore, Store, StoreError
from llama_index_crag.stores.base import digest, use_store

T = TypeVar("T")
_FORMAT = 1
_GRADES = TypeAdapter(list[Grade])


class CachedGrader(WrappingGrader):
    """Keeps another grader's grades, so that the same question on the same nodes is graded only once.

    Grades are reused while the tenant, the question, the nodes' texts, images and metadata, and `grader.version` stay
    the same. The retriever's scores are not compared, so do not cache a grader that reads them. Failures are not kept.

    Args:
        grader: The grader whose grades to keep. If it is your own, change its `version` whenever you change it.
        store: Where to keep them. None is a `MemoryStore`. Workers can share a `SQLiteStore` or a `RedisStore`.
        ttl: How long to keep them, in seconds. The default is one day.
    """

    @checked
    def __init__(self, grader: Grader, store: Store | None = None, ttl: Seconds = 86_400.0) -> None:
        self.grader = grader
        self.store = MemoryStore() if store is None else store
        self.ttl = ttl
        self.unsure = grader.unsure

    def _wrapped(self) -> Sequence[Grader]:
        return [self.grader]

    def decides(self, grade: Grade) -> bool:
        """Internal: as for the grader inside."""
        return self._thresholds is not None or self.grader.decides(grade)

    def __repr__(self) -> str:
        return f"CachedGrader({self.grader!r}, {self.store!r}, ttl={self.ttl:g})"

    def _version_parts(self) -> object:
        return self.grader.version

    async def grade_with(self, calls: Calls, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        """Internal: return the kept grades, or else ask the grader and keep what it gives."""
        key = await calls.compute(self.cache_key, question, nodes)
        grades = await self._recall(calls, key, nodes)
        if grades is None:
            # Not by `ask_grader`, so that grades which come after the deadline are still kept for the next query.
            grades = list(await calls.either(self.grader.grade, self.grader.agrade, question, nodes))
            await self._keep(calls, key, nodes, grades)
        return grades

    async def grade_many_with(self, calls: Calls, pairs: Sequence[Pair]) -> list[list[Grade]]:
        """Internal: look up each pair, and send those that are missing to the grader in one batch."""
        keys = await calls.compute(lambda: [self.cache_key(*pair) for pair in pairs])
        rows = [await self._recall(calls, key, nodes) for key, (_, nodes) in zip(keys, pairs, strict=True)]
        missing = [place for place, row in enumerate(rows) if row is None]
        fresh = await ask_many(calls, self.grader, [pairs[place] for place in missing])
        for place, grades in zip(missing, fresh, strict=True):
            rows[place] = grades
            await self._keep(calls, keys[place], pairs[place][1], grades)
        return [row or [] for row in rows]

    def cache_key(self, question: str, nodes: Sequence[NodeWithScore]) -> str | None:
        """Internal: the set's key in the store. It is None if the grader has no version, as when its model fails."""
        try:
            contents = [_content_of(node) for node in nodes]
            parts: list[object] = [current_tenant(), self.grader.version, question, contents]
            images = [(place, image_identity(node)) for place, node in enumerate(nodes) if has_image(node)]
            if images:
                parts += [images, self.sees_images]
            return f"grades:v{_FORMAT}:{digest(*parts)}"
        except Exception:
            return None

    async def _recall(self, calls: Calls, key: str | None, nodes: Sequence[NodeWithScore]) -> list[Grade] | None:
        try:
            text = key and await self._use_store(calls, partial(self.store.get, key))
        except StoreError:
            return None
        grades = read_cached_grades(text)
        if not text or not grades or len(grades) != len(nodes):
            return None
        if json.loads(text).get("hidden") not in (None, _hidden_keys(nodes)):
            return None
        spend(Spending(grade_cache_hits=1))
        return grades

    async def _keep(self, calls: Calls, key: str | None, nodes: Sequence[NodeWithScore], grades: list[Grade]) -> None:
        sound = all(isinstance(grade, Grade) and grade.score is not None and not grade.warning for grade in grades)
        if key and grades and sound:
            with suppress(StoreError, TypeError):
                plain = [replace(grade, signals=dict(grade.signals)) for grade in grades]  # JSON takes only a dict.
                written = _GRADES.dump_python(plain, warnings=False)
                text = json.dumps({"version": _FORMAT, "grades": written, "hidden": _hidden_keys(nodes)})
                await self._use_store(calls, partial(self.store.set, key, text, self.ttl, evictable=True))

    async def _use_store(self, calls: Calls, work: Callable[[], T]) -> T:
        # A store that hangs must leave time for the grading itself.
        left = time_left()
        seconds = None if left is None else max(left / 3, 0)
        return await use_store(calls, self.store, work, seconds)


def uncached(grader: Grader) -> Grader:
    """The grader behind any caches."""
    return uncached(grader.grader) if isinstance(grader, CachedGrader) else grader


def read_cached_grades(text: str | None) -> list[Grade] | None:
    """The grades in an entry. None for a missing or damaged entry, or one of another version."""
    try:
        entry = json.loads(text or "")
        return _GRADES.validate_python(entry["grades"]) if entry["version"] == _FORMAT else None
    except (ValueError, TypeError, LookupError):
        return None


def _content_of(node: NodeWithScore) -> object:
    """The metadata counts too, because the local grader reads dates and names in it."""
    return text_of(node), title_of(node, for_llm=True), sorted(map(repr, node.metadata.items()))


def _hidden_keys(nodes: Sequence[NodeWithScore]) -> str:
    """Stored in the entry rather than in its key, so that older entries, which lack it, are still found."""
    return digest([sorted(node.node.excluded_llm_metadata_keys) for node in nodes])
