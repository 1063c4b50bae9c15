"""Cases reduced to the numbers on which their verdicts turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from llama_index_crag.verdict import Thresholds

Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Rates:
    """Shares from 0 to 1, or None without such cases. `accuracy` is balanced."""

    accuracy: float | None
    answerable_correct: float | None
    false_correct: float | None
    discarded: float | None
    precision: float | None


@dataclass(frozen=True, eq=False)
class Outcomes:
    answerable: Flags
    best: Floats
    """The best score of each case; minus infinity without one."""
    ungraded: Flags
    """Whether a node has no grade. Such a case is never Incorrect."""

    @classmethod
    def of(cls, answerable: Sequence[bool], scores: Sequence[Sequence[float | None]]) -> Self:
        best = [max((score for score in row if score is not None), default=-np.inf) for row in scores]
        return cls(np.array(answerable, bool), np.array(best, float), np.array([None in row for row in scores], bool))

    def __len__(self) -> int:
        return len(self.best)

    def __getitem__(self, places: Any) -> "Outcomes":
        return Outcomes(self.answerable[places], self.best[places], self.ungraded[places])

    def where(self, chosen: Flags, other: "Outcomes") -> "Outcomes":
        """These outcomes, but `other`'s for the chosen cases."""
        best, ungraded = np.where(chosen, other.best, self.best), np.where(chosen, other.ungraded, self.ungraded)
        return Outcomes(self.answerable, best, ungraded)

    @property
    def discarded_above(self) -> Floats:
        """A case is Incorrect when the Incorrect threshold is above this."""
        return np.where(self.ungraded, np.inf, self.best)

    @property
    def shares(self) -> Floats:
        """Each case's part in the balanced accuracy."""
        yes = int(self.answerable.sum())
        return np.where(self.answerable, 0.5 / max(yes, 1), 0.5 / max(len(self) - yes, 1))

    def rates(self, cuts: Thresholds) -> Rates:
        correct, yes = self.best >= cuts.correct, self.answerable
        found, false = _share(correct[yes]), _share(correct[~yes])
        accuracy = None if found is None or false is None else (found + 1 - false) / 2
        return Rates(accuracy, found, false, _share(self.discarded_above[yes] < cuts.incorrect), _share(yes[correct]))


def _share(flags: Flags) -> float | None:
    return float(flags.mean()) if len(flags) else None
