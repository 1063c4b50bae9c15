"""The three verdicts, and the thresholds that turn a score into one."""

from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    """Whether a set of nodes answers the question."""

    CORRECT = "correct"
    AMBIGUOUS = "ambiguous"
    INCORRECT = "incorrect"

    @property
    def rank(self) -> int:
        """0 for Incorrect, 1 for Ambiguous, 2 for Correct."""
        return (Verdict.INCORRECT, Verdict.AMBIGUOUS, Verdict.CORRECT).index(self)


@dataclass(frozen=True)
class Thresholds:
    """A score of at least `correct` is Correct, one below `incorrect` is Incorrect. Equal ones give a two-way gate."""

    correct: float = 0.7
    incorrect: float = 0.3

    def __post_init__(self) -> None:
        if not 0 <= self.incorrect <= self.correct <= 1:
            raise ValueError(
                f"Thresholds need 0 <= incorrect <= correct <= 1; got correct={self.correct}, "
                f"incorrect={self.incorrect}."
            )

    def verdict(self, score: float) -> Verdict:
        if score >= self.correct:
            return Verdict.CORRECT
        return Verdict.INCORRECT if score < self.incorrect else Verdict.AMBIGUOUS
