"""Comparing graders on the same cases, paired."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from llama_index_crag.graders import Grader
from llama_index_crag.postprocessor import CorrectivePostprocessor
from llama_index_crag.tuning.cases import read_cases
from llama_index_crag.tuning.evaluation import chance
from llama_index_crag.tuning.evaluation.evaluating import FORMAT, Cases, Evaluation, Keep, evaluate
from llama_index_crag.tuning.evaluation.figures import Figure

Contender = Grader | CorrectivePostprocessor


@dataclass(frozen=True)
class Difference:
    """One grader less the baseline, in points. `wins` and `losses` count the cases that only one of them got right."""

    name: str
    baseline: str
    accuracy: Figure | None
    auc: Figure | None
    wins: int
    losses: int
    p_value: float
    """Of the difference in accuracy, adjusted for the number of graders compared."""
    significant: bool = False


@dataclass(frozen=True)
class Comparison:
    evaluations: Mapping[str, Evaluation]
    differences: tuple[Difference, ...]

    @classmethod
    def of(cls, evaluations: Mapping[str, Evaluation], seed: int = 0) -> "Comparison":
        """Compare evaluations of the same cases with the first of them."""
        (baseline, first), *others = evaluations.items()
        rows = [_difference(name, baseline, first, other, seed) for name, other in others]
        adjusted = zip(rows, chance.holm([row.p_value for row in rows]), strict=True)
        return cls(dict(evaluations), tuple(replace(r, p_value=p, significant=p < chance.LEVEL) for r, p in adjusted))

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "evaluations": {name: evaluation.to_dict() for name, evaluation in self.evaluations.items()},
            "differences": [asdict(difference) for difference in self.differences],
        }


def compare(
    cases: Cases,
    graders: Mapping[str, Contender] | Sequence[Contender],
    *,
    keep: Keep = None,
    seed: int = 0,
    show_progress: bool = False,
) -> Comparison:
    """Evaluate two or more graders or correctors, and test each against the first. A dict gives them names."""
    if not isinstance(graders, Mapping):
        graders = {f"{place}. {type(grader).__name__}": grader for place, grader in enumerate(graders, 1)}
    if len(graders) < 2 or not all(isinstance(grader, Contender) for grader in graders.values()):
        raise ValueError("compare needs two or more graders or correctors, as in {'old': grader, 'new': other}.")
    listed, evaluations = read_cases(cases), {}
    for name, given in graders.items():
        corrector = CorrectivePostprocessor(given) if isinstance(given, Grader) else given
        evaluations[name] = evaluate(listed, corrector=corrector, keep=keep, show_progress=show_progress)
    return Comparison.of(evaluations, seed)


def _difference(name: str, baseline: str, first: Evaluation, other: Evaluation, seed: int) -> Difference:
    if [run.case for run in first.runs] != [run.case for run in other.runs]:
        raise ValueError(f"{name} and {baseline} were evaluated on different cases, so they cannot be paired.")
    pairs = zip(first.runs, other.runs, strict=True)
    rows = np.array([(b.right - a.right, a.correction.confidence, b.correction.confidence) for a, b in pairs], float)
    answerable = np.array([run.case.answerable for run in first.runs])
    yes, no = rows[answerable], rows[~answerable]
    accuracy = auc = None
    if len(yes) and len(no):
        intervals = chance.paired_intervals(yes, no, seed)
        accuracy = Figure.of(float(yes[:, 0].mean() + no[:, 0].mean()) / 2, intervals[0])
        auc = Figure.of(chance.auc(yes[:, 2], no[:, 2]) - chance.auc(yes[:, 1], no[:, 1]), intervals[1])
    wins, losses = int((rows[:, 0] > 0).sum()), int((rows[:, 0] < 0).sum())
    return Difference(name, baseline, accuracy, auc, wins, losses, chance.mcnemar(yes[:, 0], no[:, 0]))
