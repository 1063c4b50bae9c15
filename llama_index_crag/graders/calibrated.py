"""Another grader's scores on a fitted scale. `tuning.calibrate` makes one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from llama_index_crag.graders.base import Grade, Grader, Pair, WrappingGrader, ask_many
from llama_index_crag.graders.local.score import Weights, probability, reason_for
from llama_index_crag.runtime.calls import Calls
from llama_index_crag.verdict import Thresholds, nearest_with_verdict, rescale

_MARGIN = 0.005


@dataclass(frozen=True)
class Scoring:
    """Turns a grade into the score that thresholds apply to."""

    scale: Thresholds
    """Where grades with a scale of their own are placed, such as those of a cascade's second grader."""
    weights: Mapping[str, float] | None = None
    """Refitted weights for a local grader's signals."""

    def score(self, grade: Grade) -> float | None:
        if grade.score is None:
            return None
        if grade.thresholds:
            return rescale(grade.score, grade.thresholds, self.scale)
        if self.weights and is_weighed(grade):
            return Weights(self.weights, self.scale).score(grade.signals)
        return grade.score


@dataclass(frozen=True)
class Curve:
    """Turns a score into a confidence (Platt scaling). It rises, so it changes no verdict."""

    slope: float = 1.0
    shift: float = 0.0

    def __post_init__(self) -> None:
        if not (0 < self.slope < math.inf and math.isfinite(self.shift)):
            raise ValueError(f"A confidence curve needs a positive slope and a finite shift; got {self}.")

    def __call__(self, score: float) -> float:
        return min(max(probability(self.slope * logit(score) + self.shift), 1e-12), 1 - 1e-12)


_FITTED = TypeAdapter(tuple[Scoring, Thresholds, Curve])


class CalibratedGrader(WrappingGrader):
    """A grader with calibrated thresholds and confidence, as `Calibration.grader` holds it.

    It asks `base` for grades, and `scoring` turns each into a raw score. `cuts` give the verdict on that score, and
    `curve` turns it into the confidence that is returned as the grade's score.
    """

    def __init__(self, base: Grader, scoring: Scoring, cuts: Thresholds, curve: Curve) -> None:
        self.base = base
        self.scoring = scoring
        self.cuts = cuts
        self.curve = curve
        correct = curve(cuts.correct)
        # Rounding must not close the Ambiguous band.
        ceiling = math.nextafter(correct, 0) if cuts.incorrect < cuts.correct else correct
        self._scale = self.thresholds = Thresholds(correct, min(curve(cuts.incorrect), ceiling))

    def _wrapped(self) -> Sequence[Grader]:
        return [self.base]

    def _version_parts(self) -> object:
        return self.base.version, _FITTED.dump_python((self.scoring, self.cuts, self.curve), warnings=False)

    def __repr__(self) -> str:
        return f"CalibratedGrader({self.base!r})"

    async def grade_many_with(self, calls: Calls, pairs: Sequence[Pair]) -> list[list[Grade]]:
        return [list(map(self._calibrate, row)) for row in await ask_many(calls, self.base, pairs)]

    def _calibrate(self, grade: Grade) -> Grade:
        if grade.is_makeshift:  # Nothing was fitted on such scores.
            return replace(grade, thresholds=grade.thresholds or self.base.thresholds)
        if (score := self.scoring.score(grade)) is None:
            return grade
        verdict = self.cuts.verdict(score)
        # The local grader words its reason to suit its own verdict, which these cuts may change.
        is_local = is_weighed(grade) and not grade.thresholds
        reason = reason_for(verdict, grade.signals) if is_local else grade.reason
        return replace(
            grade, score=nearest_with_verdict(self.curve(score), verdict, self._scale), reason=reason, thresholds=None
        )


def logit(score: float) -> float:
    """The score's log-odds, squeezed so that it is finite at 0 and 1."""
    squeezed = _MARGIN + (1 - 2 * _MARGIN) * score
    return math.log(squeezed / (1 - squeezed))


def is_weighed(grade: Grade) -> bool:
    """Whether a local grader's weights gave this score. A node that only repeats the question has none."""
    return "other_part_missing" in grade.signals
