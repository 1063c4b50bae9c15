"""The statistics behind calibrating and evaluating: exact binomial bounds, 95% intervals and significance tests.

The bounds are one-sided (Clopper-Pearson), and `risk` is the chance that one is wrong.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy  # It loads `scipy.stats`, which is slow, at first use.
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Interval = tuple[float, float]
LEVEL = 0.05
"""A p-value below this is beyond chance."""
_Z = 1.959964
_RESAMPLES = 1000


def allowed_errors(cases: int, rate: float, risk: float) -> int:
    """The most errors that still show the true rate to be at most `rate`. It is -1 if the cases are too few."""
    return int(np.searchsorted(_tails(cases, rate), risk, side="right")) - 1


def cases_needed(rate: float, risk: float) -> int:
    """The fewest cases that can show the true rate to be at most `rate`: then none may be an error."""
    return math.ceil(math.log(risk) / math.log1p(-rate))


def upper_bound(errors: int, cases: int, risk: float) -> float:
    """The highest true rate that this many errors leave open."""
    return float(scipy.stats.binomtest(errors, cases, alternative="less").proportion_ci(1 - risk).high)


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


def wilson(hits: int, count: int) -> Interval:
    low, high = scipy.stats.binomtest(hits, count).proportion_ci(method="wilson")
    return float(low), float(high)


def mean_of_shares(*groups: Sequence[bool]) -> Interval:
    """Each independent share's Wilson interval, combined in quadrature."""
    shares = np.array([sum(group) / len(group) for group in groups])
    lows, highs = np.array([wilson(sum(group), len(group)) for group in groups]).T
    below = math.hypot(*(shares - lows))
    above = math.hypot(*(highs - shares))
    return float(shares.sum() - below) / len(groups), float(shares.sum() + above) / len(groups)


def auc(yes: Sequence[float] | Floats, no: Sequence[float] | Floats) -> float:
    ranked = np.sort(no)
    wins = np.searchsorted(ranked, yes, "left") + np.searchsorted(ranked, yes, "right")
    return float(wins.sum() / (2 * len(yes) * len(no)))


def auc_interval(value: float, yes: int, no: int) -> Interval:
    """The 95% score interval of an AUC, by Hanley and McNeil's variance. It has a width even when the AUC is 1."""
    area = np.append(np.linspace(0, 1, 2001), value)
    pull = (1 - area) / (2 - area) + area / (1 + area)
    variance = area * (1 - area) * (1 + ((yes + no) / 2 - 1) * pull) / (yes * no)
    plausible = area[(area - value) ** 2 <= _Z**2 * variance]
    return float(plausible.min()), float(plausible.max())


def ratio_interval(parts: Sequence[float], wholes: Sequence[float]) -> Interval:
    """A seeded bootstrap over cases of `sum(parts) / sum(wholes)`."""
    random = np.random.default_rng(0)
    above, below = np.array(parts), np.array(wholes)
    draws = (random.integers(len(above), size=len(above)) for _ in range(_RESAMPLES))
    return _central_interval([above[draw].sum() / max(below[draw].sum(), 1) for draw in draws])


def paired_gains(yes: Floats, no: Floats) -> tuple[float, float]:
    """The gains in accuracy and in AUC. A row is a case: its gain, then its confidence before and after."""
    accuracy = float(yes[:, 0].mean() + no[:, 0].mean()) / 2
    return accuracy, auc(yes[:, 2], no[:, 2]) - auc(yes[:, 1], no[:, 1])


def paired_intervals(yes: Floats, no: Floats, seed: int) -> tuple[Interval, Interval]:
    """A seeded bootstrap over cases of `paired_gains`."""
    random = np.random.default_rng(seed)

    def resampled(rows: Floats) -> Floats:
        return rows[random.integers(len(rows), size=len(rows))]

    accuracies, aucs = zip(*(paired_gains(resampled(yes), resampled(no)) for _ in range(_RESAMPLES)), strict=True)
    return _central_interval(accuracies), _central_interval(aucs)


def mcnemar(yes: Sequence[float] | Floats, no: Sequence[float] | Floats) -> float:
    """The exact two-sided p-value of gains of -1, 0 or 1, with each class weighted as balanced accuracy weighs it."""
    yes_sums, yes_chances = _random_sign_sums(yes)
    no_sums, no_chances = _random_sign_sums(no)
    seen = abs(sum(sum(gains) / max(len(gains), 1) for gains in (yes, no)))
    as_extreme = [no_chances[abs(each + no_sums) >= seen - 1e-12].sum() for each in yes_sums]
    return min(float(yes_chances @ as_extreme), 1.0)


def excess(strata: Sequence[tuple[int, int, int]], errors: int) -> float:
    """The chance of `errors` or more in a group drawn at random. A stratum is its (cases, errors, cases drawn)."""
    chances = np.ones(1)
    for total, wrong, drawn in strata:
        chances = np.convolve(chances, scipy.stats.hypergeom.pmf(np.arange(drawn + 1), total, wrong, drawn))
    return min(float(chances[errors:].sum()), 1.0)


def holm(p_values: Sequence[float]) -> list[float]:
    """The p-values, adjusted for being tested together."""
    adjusted = [0.0] * len(p_values)
    highest = 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[place] = highest = min(max(highest, (len(p_values) - rank) * p_values[place]), 1.0)
    return adjusted


def _tails(cases: int, rate: float) -> Floats:
    """For each count, the chance of at most that many errors if the true rate is `rate`."""
    return np.asarray(scipy.stats.binom.cdf(np.arange(cases + 1), cases, rate))


def _random_sign_sums(gains: Sequence[float] | Floats) -> tuple[Floats, Floats]:
    """The means that the gains could have if each had a random sign, and the chance of each."""
    count = int(np.count_nonzero(gains))
    means = np.linspace(-count, count, count + 1) / max(len(gains), 1)
    return means, scipy.stats.binom.pmf(np.arange(count + 1), count, 0.5)


def _central_interval(values: Sequence[float]) -> Interval:
    low, high = np.quantile(values, [LEVEL / 2, 1 - LEVEL / 2])
    return float(low), float(high)
