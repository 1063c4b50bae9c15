"""Gathering what is known about each passage into the named numbers that the weights apply to."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llama_index_crag.graders.released.clues import Asked
from llama_index_crag.graders.released.reading import Reading
from llama_index_crag.graders.released.scoring import Weights, probability
from llama_index_crag.graders.released.two_step import second_steps
from llama_index_crag.graders.released.windows import Window
from llama_index_crag.nodes import Span

_NO_ANSWER = -12.0
"""A typical firm "no answer" from the reader."""


@dataclass(frozen=True)
class Finding:
    """The signals of a passage's best window, and where the reader saw an answer in it."""

    signals: Mapping[str, float]
    answer: Span | None


def findings(
    asked: Asked, reading: Reading, clues: Sequence[Mapping[str, float]], weights: Weights
) -> dict[int, Finding]:
    """A finding for each passage that has any text, by its index."""
    relevance = {window: reading.relevance(window) for window in reading.windows}
    on_topic: dict[int, float] = {}
    for window, logit in relevance.items():
        on_topic[window.owner] = max(on_topic.get(window.owner, 0.0), probability(logit))
    shared = {
        "closed": float(asked.closed),
        "length": asked.length,
        # The best of many on-topic passages scores high by chance alone.
        "crowd": math.log(max(1.0, sum(on_topic.values()))),
    }
    # A window that was not read ranks below those that were, so it is not taken to do better than they did.
    unread = min([0.0, *(answer.margin for answer in reading.answers.values())]) if reading.answers else _NO_ANSWER

    two_step = _two_step(asked, relevance)

    def finding(window: Window) -> Finding:
        answer = reading.answers.get(window)
        signals = {
            "relevance": relevance[window],
            "answer": answer.margin if answer else unread,
            "read": float(answer is not None),
            "second": float(answer is not None and window is not next(iter(reading.answers))),
            "two_step": float(window.owner in two_step),
        }
        span = window.locate(answer.span) if answer and answer.margin > 0 else None
        return Finding(signals | shared | dict(clues[window.owner]), span)

    best: dict[int, Finding] = {}
    for window in reading.windows:
        new, old = finding(window), best.get(window.owner)
        if old is None or weights.score(new.signals) > weights.score(old.signals):
            best[window.owner] = new
    return best


def _two_step(asked: Asked, relevance: Mapping[Window, float]) -> set[int]:
    """The passages that may answer together: an on-topic best one, and those that carry on from it."""
    if max(relevance.values(), default=0.0) <= 0:
        return set()
    ranked = {window.owner: window.passage for window in sorted(relevance, key=lambda window: -relevance[window])}
    owners, steps = list(ranked), second_steps(asked, list(ranked.values()))
    return {owners[place] for place in (0, *steps)} if steps else set()
