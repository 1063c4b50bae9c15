"""From the local models' logits to a score: the one place where they are weighed."""

import math
from collections.abc import Mapping

_RELEVANCE_WEIGHT = 0.7
_UNREAD_MARGIN = -12.0
"""Stands in for the reader on a node that it did not read: a typical firm "no answer"."""
_SCALE = 2 / math.log(0.7 / 0.3)
"""Puts logits of -2 and 2 at the scores 0.3 and 0.7."""
_SUBJECT_SHIFT = 4.0
"""The cross-encoder gives a bare subject lower logits than a question."""
_STRIP_REACH = 5.0


def to_score(logit: float) -> float:
    return 0.5 + 0.5 * math.tanh(logit / _SCALE / 2)


def fact_score(signals: Mapping[str, float]) -> float:
    """Whether a node answers, from the cross-encoder's `relevance` and, if it was read, the reader's `answer`."""
    margin = signals.get("answer", _UNREAD_MARGIN)
    return to_score(_RELEVANCE_WEIGHT * signals["relevance"] + (1 - _RELEVANCE_WEIGHT) * margin)


def subject_score(relevance: float, mentioned: bool) -> float:
    """Whether a node is about a subject, from the cross-encoder and whether it holds all of the subject's words."""
    score = to_score(relevance + _SUBJECT_SHIFT)
    return max(score, 0.75) if mentioned else score


def strip_score(relevance: float, best: float) -> float:
    """At least 0.5 for a strip within 5 logits of the best strip."""
    return to_score(relevance - best + _STRIP_REACH)


def within_reach(relevance: float, best: float) -> bool:
    """Whether a passage is near enough to the best passage for its strips to be worth scoring."""
    return relevance >= best - 2 * _STRIP_REACH
