"""Exact one-sided binomial bounds (Clopper-Pearson). `risk` is the chance that a bound is wrong."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_HALVINGS = 40


@lru_cache(maxsize=64)
def _tails(cases: int, rate: float) -> NDArray[np.float64]:
    """For each count, the chance of at most that many errors if the true rate is `rate`."""
    counts = np.arange(cases + 1)
    ways = np.concatenate([[0.0], np.cumsum(np.log(cases - counts[:-1]) - np.log(counts[1:]))])
    return np.cumsum(np.exp(ways + counts * math.log(rate) + (cases - counts) * math.log1p(-rate)), dtype=np.float64)


def allowed_errors(cases: int, rate: float, risk: float) -> int:
    """The most errors that still show the true rate to be at most `rate`; -1 if not even none would."""
    return int(np.searchsorted(_tails(cases, rate), risk, side="right")) - 1


def cases_needed(rate: float, risk: float) -> int:
    """The fewest cases that can show the true rate to be at most `rate`: then none may be an error."""
    return math.ceil(math.log(risk) / math.log1p(-rate))


def upper_bound(errors: int, cases: int, risk: float) -> float:
    """The highest true rate that this many errors leave open."""
    low, high = 0.0, 1.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if _tails(cases, middle)[errors] <= risk else (middle, high)
    return high


def allowed_together(demands: Sequence[tuple[int, float]], risk: float) -> list[int] | None:
    """The errors allowed for each `(cases, rate)` if all are to hold at once, or None for too few cases.

    Counts are whole, so an equal share of the risk is seldom used up. What one bound leaves goes to another.
    """
    tails = [_tails(*demand) for demand in demands]
    allowed = [0] * len(tails)
    spent = sum(tail[0] for tail in tails)
    if spent > risk:
        return None
    while True:
        steps = [(tail[k + 1], tail[k], i) for i, (tail, k) in enumerate(zip(tails, allowed, strict=True))]
        if not (fitting := [step for step in steps if spent + step[0] - step[1] <= risk]):
            return allowed
        after, before, place = min(fitting)
        spent += after - before
        allowed[place] += 1
