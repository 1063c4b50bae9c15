"""Comparing the scores of graders whose thresholds differ."""

import math

from llama_index_crag.verdict import Thresholds, Verdict


def rescale(score: float, source: Thresholds, target: Thresholds) -> float:
    """The score that lies as far into the same verdict's band on the `target` scale."""
    if source == target:
        return score
    verdict = source.verdict(score)
    (low, high), (new_low, new_high) = _band(verdict, source), _band(verdict, target)
    share = (score - low) / (high - low) if high > low else 1.0
    return within(new_low + share * (new_high - new_low), verdict, target)


def within(score: float, verdict: Verdict, scale: Thresholds) -> float:
    """The nearest score that has this verdict."""
    low, high = _band(verdict, scale)
    return max(low, min(score, high if verdict is Verdict.CORRECT else math.nextafter(high, 0)))


def _band(verdict: Verdict, scale: Thresholds) -> tuple[float, float]:
    edges = (0.0, scale.incorrect, scale.correct, 1.0)
    return edges[verdict.rank], edges[verdict.rank + 1]
