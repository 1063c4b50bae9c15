"""Fitting the confidence curve, and a local grader's weights."""

from collections.abc import Mapping, Sequence

import numpy as np

from llama_index_crag.graders.base import Grade
from llama_index_crag.graders.calibrated import Curve, is_weighed, logit
from llama_index_crag.graders.local.fitting import fit_weights
from llama_index_crag.graders.local.scoring import Weights
from llama_index_crag.tuning.calibration.cuts import most_accurate
from llama_index_crag.tuning.calibration.outcomes import Outcomes

_ROUNDS = 60
_SLOPES = (0.02, 5.0)
_FOLDS = 5
_PULL = 3.0
"""About how many cases the starting weights count for."""
_WORTHWHILE = 0.01


def fit_curve(seen: Outcomes) -> Curve:
    """Logistic regression on the score's logit, pulled gently toward no change."""
    seen = seen[(seen.best >= 0) & ~seen.ungraded]
    if len(set(seen.answerable)) < 2:
        return Curve()
    terms = np.array([[logit(score), 1.0] for score in seen.best])
    start, pull = np.array([1.0, 0.0]), np.array([0.5, 0.2])
    # Starting flat: Newton's method overshoots from a curve that is sure and wrong.
    fitted = np.zeros(2)
    for _ in range(_ROUNDS):
        chance = 0.5 + 0.5 * np.tanh(terms @ fitted / 2)
        slope = terms.T @ (chance - seen.answerable) + pull * (fitted - start)
        bend = (terms.T * (chance * (1 - chance))) @ terms + np.diag(pull)
        fitted -= 0.5 * np.linalg.solve(bend, slope)
        if (held := np.clip(fitted[0], *_SLOPES)) != fitted[0]:
            fitted += (held - fitted[0]) * np.array([1.0, -bend[0, 1] / bend[1, 1]])
    return Curve(round(float(fitted[0]), 4), round(float(fitted[1]), 4))


def refit(start: Weights, rows: Sequence[Sequence[Grade]], answerable: Sequence[bool]) -> Mapping[str, float] | None:
    """New weights, if they beat `start` by a point of accuracy in cross-validation on these cases."""
    signals = [[grade.signals for grade in row if is_weighed(grade)] for row in rows]
    labels = [label for label, nodes in zip(answerable, signals, strict=True) if nodes]
    signals = list(filter(None, signals))
    if min(sum(labels), len(labels) - sum(labels)) < 4 * _FOLDS:
        return None

    def outcomes(weights: Weights) -> Outcomes:
        return Outcomes.of(labels, [[weights.score(node) for node in nodes] for nodes in signals])

    before, folds = outcomes(start), np.arange(len(labels)) % _FOLDS

    def fitted(places: Sequence[int]) -> Weights:
        shares = list(before[list(places)].shares)
        return fit_weights(
            [signals[i] for i in places], [labels[i] for i in places], shares, start, _PULL / len(places)
        )

    gain = 0.0
    for fold in range(_FOLDS):
        train = folds != fold
        for sign, seen in ((1, outcomes(fitted(np.flatnonzero(train).tolist()))), (-1, before)):
            cut = most_accurate(seen[train], seen.best[train], 0.5)
            gain += sign * seen.shares[~train] @ ((seen.best >= cut) == seen.answerable)[~train]
    return fitted(range(len(labels))).values if gain >= _WORTHWHILE else None
