"""Choosing the two thresholds."""

import math

import numpy as np

from llama_index_crag.graders.calibrated import logit
from llama_index_crag.tuning.bounds import allowed_errors, allowed_together, cases_needed, upper_bound
from llama_index_crag.tuning.calibration.outcomes import Floats, Outcomes
from llama_index_crag.tuning.calibration.targets import CalibrationError, Targets
from llama_index_crag.verdict import Thresholds

_PRECISION_RANKS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9)
_MAX_CANDIDATES = 1000
_BLUR = 0.5
_CAUTION = 1.0
"""Standard errors that a move away from the default threshold has to earn."""


def choose_cuts(seen: Outcomes, targets: Targets, default: Thresholds) -> Thresholds:
    """The most accurate Correct threshold within the bounds, and the highest Incorrect one not above it."""
    allowed, risk, yes = allowances(seen, targets), targets.risk_each, seen.answerable
    floor, incorrect = 0.0, default.incorrect
    if "max_false_correct" in allowed:
        scores = np.sort(seen.best[~yes])[::-1]
        floor = max(math.nextafter(scores[allowed["max_false_correct"]], 2), 0.0)
        if floor > (top := max(seen.best.max(), 0.0)):
            raise _unreachable("max_false_correct", int((scores >= top).sum()), len(scores), risk, "the top score")
    if "max_discarded" in allowed:
        scores = np.sort(seen.discarded_above[yes])
        if (incorrect := scores[allowed["max_discarded"]]) < 0:
            raise _unreachable("max_discarded", int((scores < 0).sum()), len(scores), risk, "no passage")
    if targets.min_precision is None:
        steps = np.unique(seen.best[seen.best >= 0])
        candidates = np.concatenate([[floor, default.correct], (steps[1:] + steps[:-1]) / 2])
        candidates = candidates[candidates >= floor]
    else:
        candidates = _precise(seen, targets.min_precision, risk, floor)
    correct = most_accurate(seen, candidates, default.correct)
    return Thresholds(correct, float(min(incorrect, correct)))


def allowances(seen: Outcomes, targets: Targets) -> dict[str, int]:
    """The errors that each rate may show. They follow from the numbers of cases alone, never from the scores."""
    yes, risk = int(seen.answerable.sum()), targets.risk_each
    kinds = {"max_false_correct": (len(seen) - yes, "unanswerable"), "max_discarded": (yes, "answerable")}
    demands = {name: (kinds[name][0], rate) for name, rate in targets.asked.items() if name in kinds}
    allowed = allowed_together(list(demands.values()), risk * len(demands))
    if allowed is not None:
        return dict(zip(demands, allowed, strict=True))
    lacks = [
        f"{name}={rate:g} needs at least {cases_needed(rate, risk)} {kinds[name][1]} cases, and there are {count}"
        + (f", which can show {_up(upper_bound(0, count, risk))} at best" if count else "")
        for name, (count, rate) in demands.items()
        if count < cases_needed(rate, risk)
    ]
    raise CalibrationError(f"Too few cases: {'; '.join(lacks)}. Label more random cases, or loosen the bound.")


def most_accurate(seen: Outcomes, candidates: Floats, default: float) -> float:
    """By the mean of the accuracy and a blurred one, so that a lucky gap between two scores does not decide."""
    candidates = np.unique(candidates)
    candidates = candidates[:: math.ceil(len(candidates) / _MAX_CANDIDATES)]
    candidates = candidates[np.argsort(abs(candidates - default), kind="stable")]
    scored = seen.best >= 0
    if len(set(seen.answerable[scored])) < 2:
        return float(candidates[0])
    gains, best = np.where(seen.answerable, seen.shares, -seen.shares)[scored], seen.best[scored]
    logits = np.array([logit(score) for score in best])
    width = 2 * max(_BLUR * logits.std() * len(logits) ** -0.2, 1e-9)

    def merit(cut: float) -> float:
        correct, blurred = best >= cut, 0.5 + 0.5 * np.tanh((logits - logit(cut)) / width)
        changed = gains[correct != (best >= candidates[0])]
        return float(gains @ (correct + blurred) / 2 - _CAUTION * math.sqrt(changed @ changed))

    return float(max(candidates, key=merit))


def _precise(seen: Outcomes, target: float, risk: float, floor: float) -> Floats:
    """Precision need not rise with the threshold, so a few ranks, fixed beforehand, share the risk."""
    risk /= len(_PRECISION_RANKS)
    scores = np.sort(seen.best)[::-1]
    passed, reached = [], 0.0
    for rank in _PRECISION_RANKS:
        cut = max(math.nextafter(scores[int(rank * len(scores))], 2), 0.0)
        labels = seen.answerable[seen.best >= cut]
        if cut >= floor and len(labels):
            errors = int((~labels).sum())
            reached = max(reached, 1 - upper_bound(errors, len(labels), risk))
            passed += [cut] if errors <= allowed_errors(len(labels), 1 - target, risk) else []
    if not passed:
        raise CalibrationError(
            f"min_precision={target:g} cannot be shown{' together with max_false_correct' if floor else ''}: these "
            f"cases can show {math.floor(reached * 100) / 100:g} at best. It needs at least "
            f"{cases_needed(1 - target, risk)} cases judged Correct. Label more, or loosen the bound."
        )
    return np.array(passed)


def _unreachable(name: str, errors: int, cases: int, risk: float, cause: str) -> CalibrationError:
    kind = "answerable" if name == "max_discarded" else "unanswerable"
    return CalibrationError(
        f"{name} cannot be met by a useful threshold: {errors} of {cases} {kind} cases have {cause}, so "
        f"{_up(upper_bound(errors, cases, risk))} is the best that can be shown. Loosen the bound, or label more cases."
    )


def _up(share: float) -> str:
    return f"{math.ceil(share * 100) / 100:g}"
