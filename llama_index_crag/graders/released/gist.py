"""A second opinion on questions that are not worded like a quiz.

The cross-encoder and the reader learnt from short questions about facts. They reject the very passage that helps with a
customer's message, a question about oneself or a few keywords. An embedder still sees what those are about.
"""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from llama_index_crag.encoder.model import Model
from llama_index_crag.encoder.vectors import vectors
from llama_index_crag.graders.released.windows import Window
from llama_index_crag.graders.released.wording import Wording, things_in
from llama_index_crag.words import content_words

RESCUED = 0.21
"""A `gist` from here up is not below the shipped Incorrect threshold."""

_SIMILARITIES = (0.0, 0.3, 0.35, 0.58, 1.0)
_GISTS = (0.0, RESCUED, 0.3, 0.45, 0.54)
"""Below the shipped Correct threshold: an echo, or a passage on another product, is as similar as an answer."""
_ALL_KEYWORDS = 0.35
"""The least similarity of a window that holds every keyword."""
_ABSENT = 0.1
"""Off the similarity of a passage that lacks the thing asked about: how to cook one dish is much like another."""
_BEFORE, _AFTER = 1, 2
_PARAGRAPH_WORDS = 20
_END = 1000
"""The characters that are read at each end of a longer question."""


@dataclass(frozen=True)
class Gist:
    """By a passage's index: how close its nearest window is to the question, and the strips around that window."""

    wording: Wording
    similarities: Mapping[int, float] = field(default_factory=dict)
    around: Mapping[int, range] = field(default_factory=dict)

    @classmethod
    def of(cls, embedder: Model | None, question: str, wording: Wording, windows: Sequence[Window]) -> "Gist":
        if embedder is None or wording is Wording.QUIZ:
            return cls(wording)
        keywords, things = set(content_words(question)), things_in(question, wording)
        words = {window: set(content_words(window.titled)) for window in windows}
        present = {window.owner for window in windows if not things or not things.isdisjoint(words[window])}
        near = {
            window: max(value, _ALL_KEYWORDS * (wording is Wording.KEYWORDS and keywords <= words[window]))
            for window, value in similarities(embedder, question, windows, present).items()
        }
        owned: dict[int, list[Window]] = {}
        for window in sorted(windows, key=lambda window: window.strips.start):
            owned.setdefault(window.owner, []).append(window)
        nearest, around = {}, {}
        for owner, row in owned.items():
            at = int(np.argmax([near[window] for window in row]))
            nearest[owner] = near[row[at]] - _ABSENT * (owner not in present)
            beside = row[max(at - _BEFORE, 0) : at + _AFTER + 1]
            around[owner] = range(beside[0].strips.start, beside[-1].strips.stop)
        return cls(wording, nearest, around)

    def signals(self, owner: int, clues: Mapping[str, float]) -> dict[str, float]:
        """`gist` is the least score of the passage. A rival number rules it out; a message's are often incidental."""
        if owner not in self.similarities or (clues["conflict"] and self.wording is not Wording.MESSAGE):
            return {}
        similarity = self.similarities[owner]
        return {"similarity": similarity, "gist": float(np.interp(similarity, _SIMILARITIES, _GISTS))}


def is_rescued(signals: Mapping[str, float]) -> bool:
    return signals.get("gist", 0.0) >= RESCUED


def similarities(
    embedder: Model, question: str, windows: Sequence[Window], by_paragraph: Container[int] = ()
) -> dict[Window, float]:
    """In the passages `by_paragraph`, a long paragraph also counts alone, since its neighbours would dilute it."""
    if not windows:
        return {}
    clipped = question if len(question) <= 2 * _END else f"{question[:_END]} {question[-_END:]}"
    parts = [(window, window.titled) for window in windows]
    parts += [(window, text) for window in windows if window.owner in by_paragraph for text in _paragraphs(window)]
    asked, *found = vectors(embedder, [clipped, *(text for _, text in parts)])
    nearest: dict[Window, float] = {}
    for (window, _), vector in zip(parts, found, strict=True):
        nearest[window] = max(nearest.get(window, -1.0), float(asked @ vector))
    return nearest


def _paragraphs(window: Window) -> list[str]:
    paragraphs = re.split(r"\n[ \t\r]*\n", window.text.body)
    return [text for text in paragraphs if len(paragraphs) > 1 and len(text.split()) >= _PARAGRAPH_WORDS]
