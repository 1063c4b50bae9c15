"""Grading private copies of nodes, so that nothing can change the caller's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llama_index.core.schema import NodeWithScore

from llama_index_crag.calls import Calls
from llama_index_crag.correction.graded import Graded
from llama_index_crag.correction.limits import Limits
from llama_index_crag.correction.naming import misnamed
from llama_index_crag.correction.record import Stage
from llama_index_crag.correction.trace import Trace
from llama_index_crag.freshness import Freshness
from llama_index_crag.graders.asking import ask_grader
from llama_index_crag.graders.base import Grade, Grader
from llama_index_crag.nodes import copy_of, is_media, text_of
from llama_index_crag.sources.base import Source


@dataclass(frozen=True)
class Given:
    """Grades that a batch got ahead of the loop, and this case's share of the time that took."""

    grades: Sequence[Grade]
    seconds: float


@dataclass(frozen=True)
class Examiner:
    grader: Grader
    limits: Limits
    freshness: Freshness | None
    must_name: tuple[str, ...] = ()

    def admit(self, trace: Trace, nodes: Sequence[NodeWithScore], source: Source | None = None) -> list[Graded]:
        """Private, still ungraded copies of the nodes, less the blank ones. Unusable ones are marked."""
        nodes = list(nodes)
        for node in nodes:
            if not isinstance(node, NodeWithScore):
                raise TypeError(f"Expected NodeWithScore objects, got {type(node).__name__}; wrap each in one.")
        nodes = [node for node in nodes if text_of(node).strip() or is_media(node)]
        stale = [""] * len(nodes)
        if self.freshness:
            stale = self.freshness.assess(nodes, checked=source is not None and not source.retry)
            trace.warnings += self.freshness.unread(nodes)
        admitted = []
        for place, (node, reason) in enumerate(zip(nodes, stale, strict=True)):
            text = text_of(node)
            skipped = self.limits.excess(place, text) if text.strip() else "it has no text"
            grade = Grade(None, skipped)
            admitted.append(Graded(copy_of(node), text, grade, self.grader.thresholds, source, reason, not skipped))
        names = misnamed(trace.question, nodes, () if trace.passed_through else self.must_name)
        return [_ruled_out(g, name) if name else g for g, name in zip(admitted, names, strict=True)]

    async def grade(
        self, calls: Calls, trace: Trace, admitted: Sequence[Graded], stage: str, given: Given | None = None
    ) -> list[Graded]:
        """Grade all gradable nodes in one call, and note what went wrong."""
        if given is None:
            with trace.stage(stage):
                nodes = gradable(admitted)
                grades: Sequence[Grade] = await ask_grader(calls, self.grader, trace.question, nodes) if nodes else []
        else:
            grades = given.grades
            trace.started -= given.seconds
            trace.stages.append(Stage(stage, round(given.seconds, 6)))
        found = dict(zip((g for g in admitted if g.gradable), grades, strict=True))
        graded = [
            replace(g, grade=found[g], thresholds=found[g].thresholds or self.grader.thresholds) if g in found else g
            for g in admitted
        ]
        trace.warnings += [grade.warning for grade in grades if grade.warning]
        trace.warnings += [f"Could not grade: {g.grade.reason}" for g in graded if g.missed]
        return graded


def _ruled_out(graded: Graded, name: str) -> Graded:
    grade = Grade(0.0, f'it is about "{name}", which the question does not name')
    return replace(graded, grade=grade, gradable=False, misnamed=name)


def gradable(admitted: Sequence[Graded]) -> list[NodeWithScore]:
    """What a grader is shown: further copies of the nodes."""
    return [copy_of(g.node) for g in admitted if g.gradable]
