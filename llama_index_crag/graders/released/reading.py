"""Running the models over a set of passages, spending them only where they can change the outcome."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llama_index_crag.encoder.model import Model
from llama_index_crag.encoder.pairs import Answer, answers, relevance
from llama_index_crag.graders.released.clues import Asked
from llama_index_crag.graders.released.windows import Window, windows_of
from llama_index_crag.strips import Passage
from llama_index_crag.words import content_words

Place = tuple[Window, int]
"""A strip, as its window and its index in the passage."""

LOOSELY_RELATED = -5.0
"""Below this relevance a passage is called off topic."""

_LIKELY_STRIPS = 2
_OPENED_WINDOWS, _OPENED_REACH = 3, 7.0
_HOPELESS = -8.0
"""Below this relevance no answer that the reader finds can save a window, so it is not asked."""
_SECOND_REACH = 3.0


@dataclass(frozen=True)
class Reading:
    """The models' raw outputs. Windows come best first; only the best have their strips scored or an answer sought."""

    windows: Mapping[Window, float]
    strips: Mapping[Place, float]
    answers: Mapping[Window, Answer]

    def relevance(self, window: Window) -> float:
        """A window is as relevant as its best part."""
        return max(self.windows[window], *(self.strips.get((window, i), -math.inf) for i in window.strips))


def read(
    question: str, passages: Sequence[Passage], handicaps: Sequence[float], cross_encoder: Model, reader: Model | None
) -> Reading:
    """`handicaps` are logits to take off each passage when choosing which windows deserve a closer look."""
    windows = [window for i, p in enumerate(passages) for window in windows_of(i, p, cross_encoder.tokenizer)]
    likely = _likely_strips(Asked.of(question), windows)
    logits = relevance(cross_encoder, question, [*(w.text for w in windows), *(w.strip(i) for w, i in likely)])()
    first = Reading(
        dict(zip(windows, logits, strict=False)), dict(zip(likely, logits[len(windows) :], strict=True)), {}
    )
    standing = {window: first.relevance(window) - handicaps[window.owner] for window in windows}
    ranked = sorted(windows, key=lambda window: -standing[window])
    if not ranked:
        return first

    def within(reach: float, count: int) -> list[Window]:
        return [window for window in ranked[:count] if standing[window] >= standing[ranked[0]] - reach]

    # The reader works on one core while the cross-encoder scores strips on the others.
    candidates = [window for window in within(_SECOND_REACH, 2) if reader and standing[window] > _HOPELESS]
    pending = answers(reader, question, [candidates[0].text]) if reader and candidates else None
    opened = within(_OPENED_REACH, _OPENED_WINDOWS)
    strips = {(w, w.strips[0]): first.windows[w] for w in opened if len(w.strips) == 1} | dict(first.strips)
    places = [(w, i) for w in opened for i in w.strips if (w, i) not in strips]
    strips.update(zip(places, relevance(cross_encoder, question, [w.strip(i) for w, i in places])(), strict=True))
    found = {candidates[0]: pending()[0]} if pending else {}
    if reader and len(candidates) > 1 and found[candidates[0]].margin < 0:
        found[candidates[1]] = answers(reader, question, [candidates[1].text])()[0]
    return Reading({window: first.windows[window] for window in ranked}, strips, found)


def _likely_strips(asked: Asked, windows: Sequence[Window]) -> list[Place]:
    """The strips that share the rarest words with the question. Among unrelated text, a window would hide them."""
    shared = {(w, i): asked.words.intersection(content_words(w.body(i))) for w in windows for i in w.strips}
    counts = Counter(word for words in shared.values() for word in words)
    weights = {place: sum(counts[word] ** -0.5 for word in sorted(words)) for place, words in shared.items() if words}
    best = sorted(weights, key=lambda place: -weights[place])[:_LIKELY_STRIPS]
    return [(window, i) for window, i in best if len(window.strips) > 1]
