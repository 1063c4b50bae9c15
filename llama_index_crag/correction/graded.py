"""Graded nodes, and the pure rules that turn their grades into a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from llama_index.core.schema import NodeWithScore

from llama_index_crag.correction.record import LOCAL
from llama_index_crag.graders.base import Grade
from llama_index_crag.graders.scales import rescale
from llama_index_crag.nodes import is_media, title_of
from llama_index_crag.strips import Passage
from llama_index_crag.verdict import Thresholds, Verdict

UNKNOWN_CONFIDENCE = 0.5


@dataclass(frozen=True, eq=False)
class Graded:
    """A private copy of a node, with its original text and its grade."""

    node: NodeWithScore
    text: str
    grade: Grade
    thresholds: Thresholds
    origin: str = LOCAL
    external: bool = False

    @cached_property
    def verdict(self) -> Verdict | None:
        return None if self.grade.score is None else self.thresholds.verdict(self.grade.score)

    @cached_property
    def passage(self) -> Passage:
        grade = self.grade
        passage = Passage(
            self.text, title_of(self.node), grade.score, self.verdict, grade.picks, grade.answer, grade.strip_scores
        )
        # A caption is graded, but never trimmed.
        return replace(passage, verdict=None) if is_media(self.node) else passage

    @property
    def helps(self) -> bool:
        return self.verdict in (Verdict.CORRECT, Verdict.AMBIGUOUS)


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    confidence: float
    thresholds: Thresholds | None = None
    ungraded: bool = False
    combine: str = "best"
    trusted_above: float | None = None


def judge(graded: Sequence[Graded], combine: str = "best") -> Judgement:
    """The verdict follows the best grade, or the mean. "Could not grade" is never read as irrelevant."""
    if not graded:
        return Judgement(Verdict.INCORRECT, 0.0)
    known = [(g.verdict, g.grade.score, g.thresholds) for g in graded if g.verdict and g.grade.score is not None]
    best = Judgement(*max(known, key=lambda k: (k[0].rank, k[1]))) if known else None
    # An image without a caption has nothing to grade, and does not overrule the nodes that have.
    missed = sum(g.verdict is None and bool(g.text.strip()) for g in graded)
    if combine == "mean" and best and (scale := best.thresholds):
        # An ungraded node counts as 0, so that Correct stands only if it would whatever that node's grade.
        scores = [rescale(score, own, scale) for _, score, own in known] + [0.0] * missed
        mean = min(
            max(fmean(scores), min(scores)), max(scores)
        )  # Rounding must not push equal scores over a threshold.
        best = Judgement(scale.verdict(mean), mean, scale, combine=combine)
    if best is None or (missed and best.verdict is not Verdict.CORRECT):
        return Judgement(Verdict.AMBIGUOUS, UNKNOWN_CONFIDENCE, ungraded=True)
    return best
