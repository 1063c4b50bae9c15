"""A second opinion on questions that are not worded like a quiz.

The cross-encoder and the reader learnt from short questions about facts. They reject the very passage that helps with a
customer's message, a question about oneself or a few keywords. An embedder still sees what those are about.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from llama_index_crag.encoder.model import Model
from llama_index_crag.encoder.vectors import vectors
from llama_index_crag.graders.local.windows import Window
from llama_index_crag.graders.local.wording import Wording, things_in
from llama_index_crag.words import content_words

RESCUED = 0.21
"""A `gist` from here up is not below the shipped Incorrect threshold."""

_SIMILARITIES = (0.0, 0.3, 0.35, 0.58, 1.0)
_FULL = (0.0, RESCUED, 0.3, 0.55, 0.95)
_CAPPED = (0.0, RESCUED, 0.3, 0.45, 0.54)
"""Below the shipped Correct threshold: a passage on the right topic need not answer."""
_ALL_KEYWORDS = 0.35
"""The least similarity of a window that holds every keyword."""
_ABSENT = 0.1
"""Off the similarity of a passage that lacks the thing asked about: how to cook one dish is much like another."""


@dataclass(frozen=True)
class Gist:
    """How close each passage's nearest window is to the question, by the passage's index."""

    wording: Wording
    similarities: Mapping[int, float]

    @classmethod
    def of(cls, embedder: Model | None, question: str, wording: Wording, windows: Iterable[Window]) -> "Gist":
        if embedder is None or wording is Wording.QUIZ:
            return cls(wording, {})
        texts = {window: window.titled for window in windows}
        asked, *found = vectors(embedder, [question, *texts.values()])
        keywords, things = set(content_words(question)), things_in(question)
        nearest: dict[int, float] = {}
        held: dict[int, set[str]] = {}
        for (window, text), vector in zip(texts.items(), found, strict=True):
            words = set(content_words(text))
            least = _ALL_KEYWORDS if wording is Wording.KEYWORDS and keywords <= words else 0.0
            nearest[window.owner] = max(nearest.get(window.owner, 0.0), float(asked @ vector), least)
            held.setdefault(window.owner, set()).update(words)
        if things and wording is not Wording.MESSAGE:
            nearest = {i: value - _ABSENT * things.isdisjoint(held[i]) for i, value in nearest.items()}
        return cls(wording, nearest)

    def signals(self, owner: int, clues: Mapping[str, float]) -> dict[str, float]:
        """`gist` is the least score of the passage. Only a message says enough for that to be Correct.

        A message's names and numbers are often incidental, so lacking them rules out only Correct.
        """
        is_message = self.wording is Wording.MESSAGE
        if owner not in self.similarities or (clues["conflict"] and not is_message):
            return {}
        scale = _FULL if is_message and not clues["conflict"] and clues["missing_names"] < 1 else _CAPPED
        similarity = self.similarities[owner]
        return {"similarity": similarity, "gist": float(np.interp(similarity, _SIMILARITIES, scale))}
