"""Graded nodes, and the pure rules that turn their grades into a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from llama_index.core.schema import NodeWithScore

from llama_index_crag.correction.record import LOCAL
from llama_index_crag.graders.base import Grade
from llama_index_crag.graders.scales import rescale
from llama_index_crag.nodes import is_media, origin_of, title_of
from llama_index_crag.sources.base import Source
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
    source: Source | None = None
    stale: str = ""
    """Why the node is out of date, if it is."""
    gradable: bool = True
    misnamed: str = ""
    """The name of what the node is about, if the question must give it and does not."""

    @property
    def origin(self) -> str:
        return self.source.name if self.source else LOCAL

    @property
    def external(self) -> bool:
        return self.source is not None and self.source.external

    @property
    def missed(self) -> bool:
        """Whether it could not be graded. An image without a caption has nothing to grade."""
        return self.verdict is None and bool(self.text.strip())

    @cached_property
    def verdict(self) -> Verdict | None:
        if self.misnamed:
            return Verdict.INCORRECT
        return None if self.grade.score is None else self.thresholds.verdict(self.grade.score)

    @cached_property
    def passage(self) -> Passage:
        grade = self.grade
        passage = Passage(
            self.text,
            title_of(self.node),
            grade.score,
            self.verdict,
            grade.picks,
            grade.answer,
            grade.strip_scores,
            origin=origin_of(self.node),
        )
        # A caption is graded, but never trimmed.
        return replace(passage, verdict=None) if is_media(self.node) else passage

    @property
    def usable(self) -> bool:
        return not self.stale and not self.misnamed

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
    stale: bool = False


def judge(graded: Sequence[Graded], combine: str = "best") -> Judgement:
    """The verdict of the fresh nodes. A stale node that helps makes it Ambiguous at least, and never Correct."""
    fresh = _judge([g for g in graded if not g.stale], combine)
    stale = _judge([g for g in graded if g.stale], "best")
    if fresh.verdict is Verdict.CORRECT or fresh.ungraded or stale.verdict is Verdict.INCORRECT:
        return stale if fresh.thresholds is None and stale.thresholds and not fresh.ungraded else fresh
    if stale.verdict is Verdict.CORRECT:
        return Judgement(Verdict.AMBIGUOUS, UNKNOWN_CONFIDENCE, stale.thresholds, stale=True)
    return fresh if fresh.verdict is Verdict.AMBIGUOUS else stale


def _judge(graded: Sequence[Graded], combine: str) -> Judgement:
    """The verdict follows the best grade, or the mean. "Could not grade" is never read as irrelevant."""
    if not graded:
        return Judgement(Verdict.INCORRECT, 0.0)
    known = [(g.verdict, g.grade.score, g.thresholds) for g in graded if g.verdict and g.grade.score is not None]
    best = Judgement(*max(known, key=lambda k: (k[0].rank, k[1]))) if known else None
    missed = sum(g.missed for g in graded)
    if combine == "mean" and best and (scale := best.thresholds):
        # An ungraded node counts as 0, so that Correct stands only if it would whatever that node's grade.
        scores = [rescale(score, own, scale) for _, score, own in known] + [0.0] * missed
        # Rounding must not push equal scores over a threshold.
        mean = min(max(fmean(scores), min(scores)), max(scores))
        best = Judgement(scale.verdict(mean), mean, scale, combine=combine)
    if best is None or (missed and best.verdict is not Verdict.CORRECT):
        return Judgement(Verdict.AMBIGUOUS, UNKNOWN_CONFIDENCE, ungraded=True)
    return best
