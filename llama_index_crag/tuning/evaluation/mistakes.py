"""Where verdicts and labels disagree."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llama_index_crag.tuning.evaluation.figures import by_label, percent
from llama_index_crag.tuning.evaluation.runs import Run
from llama_index_crag.verdict import Verdict

_EXCERPT = 300
_POINTS = 101


@dataclass(frozen=True)
class Mistake:
    """`passage` is the start of the best-graded one, and `reason` is its grade's."""

    id: str
    question: str
    answerable: bool
    verdict: Verdict
    confidence: float
    reason: str
    passage: str


@dataclass(frozen=True)
class Point:
    """The percentages of answerable and of unanswerable cases whose confidence is at least `threshold`."""

    threshold: float
    answerable: float
    unanswerable: float


def confusion(runs: Sequence[Run]) -> dict[str, dict[str, int]]:
    return {
        label: {verdict.value: sum(run.correction.verdict is verdict for run in group) for verdict in Verdict}
        for label, group in zip(("answerable", "unanswerable"), by_label(runs), strict=True)
    }


def worst(runs: Sequence[Run], count: int) -> tuple[Mistake, ...]:
    """The mistakes whose confidence is furthest from the label."""
    wrong = sorted((r for r in runs if not r.right), key=lambda r: -abs(r.case.answerable - r.correction.confidence))
    return tuple(map(_mistake, wrong[:count]))


def trade_off(runs: Sequence[Run]) -> tuple[Point, ...]:
    yes, no = (np.array([run.correction.confidence for run in group]) for group in by_label(runs))
    if not len(yes) or not len(no):
        return ()
    cuts = np.unique(np.concatenate([yes, no]))
    cuts = cuts[np.linspace(0, len(cuts) - 1, min(len(cuts), _POINTS)).round().astype(int)]
    return tuple(Point(float(c), percent(float((yes >= c).mean())), percent(float((no >= c).mean()))) for c in cuts)


def _mistake(run: Run) -> Mistake:
    case, correction = run.case, run.correction
    best = max(correction.grades, key=lambda grade: grade.score or 0, default=None)
    texts = {node.node_id: passage.text for node, passage in zip(case.nodes(), case.passages, strict=True)}
    reason, passage = (best.reason, texts[best.source_id][:_EXCERPT]) if best else ("nothing was retrieved", "")
    if correction.passed_through:
        reason = "the question was read as seeking no fact"
    return Mistake(case.id, case.question, case.answerable, correction.verdict, correction.confidence, reason, passage)
