"""Fitting the weights to labelled cases."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from llama_index_crag.graders.local.scoring import Weights

_ROUNDS = 50


def fit_weights(
    cases: Sequence[Sequence[Mapping[str, float]]],
    answerable: Sequence[bool],
    importance: Sequence[float],
    start: Weights,
    pull: float,
) -> Weights:
    """Logistic regression on each case's best node, by Newton's method.

    A case is the signals of its nodes, and only the features in `start` are fitted. `pull` holds each weight near its
    start, in units of its feature's spread; `importance` weighs the cases and sums to 1.
    """
    names = list(start.values)
    rows = [np.array([[terms[name] for name in names] for terms in map(start.features, case)]) for case in cases]
    wanted, share, prior = np.array(answerable, float), np.array(importance), np.array(list(start.values.values()))
    spread = np.concatenate(rows).var(axis=0)
    ridge = pull * np.where(spread > 0, spread, 1e-3)
    weights = prior
    for _ in range(_ROUNDS):
        best = np.array([nodes[(nodes @ weights).argmax()] for nodes in rows])
        chance = 0.5 + 0.5 * np.tanh(best @ weights / 2)
        slope = best.T @ (share * (chance - wanted)) + ridge * (weights - prior)
        curve = (best.T * (share * chance * (1 - chance))) @ best + np.diag(ridge)
        # Half steps, because the best node of a case can change with the weights.
        weights = weights - 0.5 * np.linalg.solve(curve, slope)
    return replace(start, values={name: round(float(weight), 3) for name, weight in zip(names, weights, strict=True)})
