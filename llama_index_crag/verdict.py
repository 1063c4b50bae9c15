"""The three verdicts, and the thresholds that turn a score into one."""

import math
from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    """Whether a node, or a set of nodes, answers the question. Being on the topic is not enough.

    Each member equals its name in lower case, so `verdict == "correct"` works. The descriptions below say what the
    default `Policy` does.

    Attributes:
        CORRECT: The nodes answer the question. They are trimmed and passed on. Nothing is searched, unless the answer
            has a gap.
        AMBIGUOUS: The nodes may help, or could not be graded. They are kept, and more is searched for.
        INCORRECT: The answer does not seem to be there, so more is searched for. The nodes are discarded, unless only
            the local models say so and a generator will read them. If nothing is left, the question is refused.
    """

    CORRECT = "correct"
    AMBIGUOUS = "ambiguous"
    INCORRECT = "incorrect"

    @property
    def rank(self) -> int:
        """The verdict as a number to sort by: 0 for Incorrect, 1 for Ambiguous and 2 for Correct."""
        return (Verdict.INCORRECT, Verdict.AMBIGUOUS, Verdict.CORRECT).index(self)


@dataclass(frozen=True)
class Thresholds:
    """The two scores that divide a grader's scale into the three verdicts.

    Thresholds belong to a grader, because the scores of different graders are not comparable. With equal values no
    score is Ambiguous. With `incorrect=0` no score is Incorrect.

    Args:
        correct: A score of at least this is Correct.
        incorrect: A score below this is Incorrect. A score between the two is Ambiguous.

    Raises:
        ValueError: Unless `0 <= incorrect <= correct <= 1`.
    """

    correct: float = 0.7
    incorrect: float = 0.3

    def __post_init__(self) -> None:
        if not 0 <= self.incorrect <= self.correct <= 1:
            raise ValueError(
                f"Thresholds need 0 <= incorrect <= correct <= 1; got correct={self.correct}, "
                f"incorrect={self.incorrect}."
            )

    def verdict(self, score: float) -> Verdict:
        """Return the verdict for a score from 0 to 1."""
        if score >= self.correct:
            return Verdict.CORRECT
        return Verdict.INCORRECT if score < self.incorrect else Verdict.AMBIGUOUS


def rescale(score: float, source: Thresholds, target: Thresholds) -> float:
    """The score that lies as far into the same verdict's band on the `target` scale."""
    if source == target:
        return score
    verdict = source.verdict(score)
    (low, high), (new_low, new_high) = _band(verdict, source), _band(verdict, target)
    share = (score - low) / (high - low) if high > low else 1.0
    return nearest_with_verdict(new_low + share * (new_high - new_low), verdict, target)


def nearest_with_verdict(score: float, verdict: Verdict, scale: Thresholds) -> float:
    """The nearest score that has this verdict."""
    low, high = _band(verdict, scale)
    return max(low, min(score, high if verdict is Verdict.CORRECT else math.nextafter(high, 0)))


def _band(verdict: Verdict, scale: Thresholds) -> tuple[float, float]:
    edges = (0.0, scale.incorrect, scale.correct, 1.0)
    return edges[verdict.rank], edges[verdict.rank + 1]
