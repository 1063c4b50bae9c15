"""Choosing the band of scores in which a cascade asks its second grader."""

import math
from collections.abc import Sequence

import numpy as np

from llama_index_crag.graders.base import Grader
from llama_index_crag.graders.calibrated import logit
from llama_index_crag.graders.local.scoring import probability
from llama_index_crag.tuning.bounds import allowed_errors, cases_needed, upper_bound
from llama_index_crag.tuning.calibration.outcomes import Flags, Outcomes
from llama_index_crag.tuning.calibration.targets import CalibrationError
from llama_index_crag.verdict import Thresholds

Band = tuple[float, float]
_WIDTHS = np.geomspace(0.01, 20, 300)
_LEAST_REACH = 0.5
_CLEARLY = 2.0
"""Standard errors by which a narrower band must win."""


def nested_bands(first: Grader) -> list[Band]:
    """Ever wider bands around the Correct threshold, in the proportions of the grader's own. No case shapes them."""
    centre = first.thresholds.correct
    low, high = first.unsure or (first.thresholds.incorrect, centre)
    middle = logit(centre)
    down, up = max(middle - logit(low), _LEAST_REACH), max(logit(high) - middle, _LEAST_REACH)
    wider = [(probability(middle - down * width), probability(middle + up * width)) for width in _WIDTHS]
    return [(centre, centre), *((min(round(a, 4), centre), max(round(b, 4), centre)) for a, b in wider)]


def escalated(firsts: Outcomes, band: Band) -> Flags:
    return (firsts.best < band[1]) & ((firsts.best >= band[0]) | firsts.ungraded)


def within_bound(bands: Sequence[Band], firsts: Outcomes, limit: float, risk: float) -> list[Band]:
    """The bands, up to the first that cannot be shown to escalate at most `limit` of new cases."""
    if (allowed := allowed_errors(len(firsts), limit, risk)) < 0:
        raise CalibrationError(
            f"Too few cases: max_escalated={limit:g} needs at least {cases_needed(limit, risk)} to choose the band on, "
            f"and there are {len(firsts)}. Label more random cases, or loosen the bound."
        )
    if passed := [band for band in bands if escalated(firsts, band).sum() <= allowed]:
        return passed
    always = int(escalated(firsts, bands[0]).sum())
    raise CalibrationError(
        f"max_escalated={limit:g} cannot be met: the first grader could not grade {always} of {len(firsts)} cases, so "
        f"{math.ceil(100 * upper_bound(always, len(firsts), risk)) / 100:g} is the best that can be shown."
    )


def best_band(bands: Sequence[Band], firsts: Outcomes, settled: Outcomes, scale: Thresholds) -> Band:
    """The widest band, unless the second grader clearly does harm in it. `settled` are the outcomes with the widest."""
    right = [(outcomes.best >= scale.correct) == firsts.answerable for outcomes in (firsts, settled)]
    harm = firsts.shares * (right[0].astype(float) - right[1])

    def gain(band: Band) -> float:
        spared = harm[~escalated(firsts, band)]
        return float(spared.sum() - _CLEARLY * math.sqrt((spared**2).sum()))

    return max(reversed(bands), key=gain)
