"""Ranking by keywords, which finds the codes, names and part numbers that an embedder overlooks."""

import logging
import os
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, wait
from functools import cache
from typing import Any

import numpy as np
from llama_index.core.schema import BaseNode, MetadataMode

from llama_index_crag.runtime.calls import start_thread
from llama_index_crag.stores.base import ForkLock
from llama_index_crag.text.words import content_words

_LONGEST_WAIT = 5.0
"""Seconds from the start of a build for which queries wait for it. Later ones go on without it."""
_QUICK_BUILD = 0.5
"""Seconds. Queries do not wait for a slower index to be built again, and it gets a tenth of the time at most."""
_OLDEST = 600.0
"""Seconds after which an index is built again, in case nodes were changed in place."""


@cache
def _bm25s() -> Any:
    """Imported at first use, since it also imports SciPy, Numba and JAX where they are installed."""
    import bm25s

    logging.getLogger("bm25s").setLevel(logging.NOTSET)  # It sets DEBUG, which would fill an app's log.
    return bm25s


class Keywords:
    """A BM25 index of some texts."""

    def __init__(self, texts: Iterable[str]) -> None:
        vocabulary: dict[str, int] = {}
        word_ids = [[vocabulary.setdefault(word, len(vocabulary)) for word in content_words(text)] for text in texts]
        self._bm25 = _bm25s().BM25() if vocabulary else None
        if self._bm25:
            self._bm25.index((word_ids, vocabulary), show_progress=False)

    def best(self, query: str, count: int) -> list[int]:
        """The places of the texts that match best, in order. Each shares a word with the query."""
        words = content_words(query)
        if not self._bm25 or not words:
            return []
        scores = self._bm25.get_scores(words)
        matching = np.flatnonzero(scores)
        best_first = matching[np.argsort(-scores[matching], kind="stable")]
        return [int(place) for place in best_first[:count]]


class NodeKeywords:
    """A BM25 index of nodes. It holds their ids and no text, so whoever uses a hit must fetch it from the store."""

    def __init__(self, nodes: Sequence[BaseNode]) -> None:
        self._ids = [node.node_id for node in nodes]
        self._keywords = Keywords(node.get_content(MetadataMode.EMBED) for node in nodes)

    def best(self, query: str, count: int) -> list[str]:
        return [self._ids[place] for place in self._keywords.best(query, count)]


def keywords_of_corpus(owner: object, state: Hashable, load: Callable[[], Sequence[BaseNode]]) -> NodeKeywords | None:
    """The index of a whole corpus, which is kept for as long as its `owner` lives. None while it is first built.

    `load` gives the nodes. It is called in the background, and again when `state` has changed. This may block.
    """
    with _lock:
        if id(owner) not in _corpora:
            _corpora[id(owner)] = _Corpus()
            weakref.finalize(owner, _corpora.pop, id(owner), None)
        corpus = _corpora[id(owner)]
        corpus.refresh(state, load)
    return corpus.latest()


class _Corpus:
    """The latest keyword index of one corpus, and the building of the next."""

    def __init__(self) -> None:
        self._state: Hashable = None
        self._building: Future[None] | None = None
        self._keywords: NodeKeywords | None = None
        self._started = 0.0
        self._build_seconds = 0.0

    def refresh(self, state: Hashable, load: Callable[[], Sequence[BaseNode]]) -> None:
        if self._building:
            age = time.monotonic() - self._started
            is_current = state == self._state and age < _OLDEST
            is_resting = self._build_seconds > _QUICK_BUILD and age < 10 * self._build_seconds
            if is_current or is_resting or not self._building.done():
                return
        self._state = state
        self._started = time.monotonic()
        self._building = start_thread(lambda: self._build(load))

    def latest(self) -> NodeKeywords | None:
        if self._building and self._build_seconds <= _QUICK_BUILD:
            wait([self._building], timeout=max(0.0, self._started + _LONGEST_WAIT - time.monotonic()))
        return self._keywords

    def _build(self, load: Callable[[], Sequence[BaseNode]]) -> None:
        try:
            self._keywords = NodeKeywords(load())
        except Exception as error:
            self._state = None  # So the next query tries again.
            logging.getLogger(__name__).warning("Could not index the nodes by keywords: %s", type(error).__name__)
        self._build_seconds = time.monotonic() - self._started


_lock = ForkLock()
_corpora: dict[int, _Corpus] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_corpora.clear)  # A child has none of the threads that were building them.
