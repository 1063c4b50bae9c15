"""Grading private copies of nodes, so that nothing can change the caller's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from llama_index.core.schema import NodeWithScore

from llama_index_crag.calls import Calls
from llama_index_crag.correction.graded import Graded
from llama_index_crag.correction.record import Stage
from llama_index_crag.correction.trace import Trace
from llama_index_crag.graders.asking import ask_grader
from llama_index_crag.graders.base import Grade, Grader
from llama_index_crag.nodes import copy_of, is_media, text_of


@dataclass(frozen=True)
class Given:
    """Grades that a batch got ahead of the loop, and this case's share of the time that took."""

    grades: Sequence[Grade]
    seconds: float


def admit(nodes: Sequence[NodeWithScore], grader: Grader) -> list[Graded]:
    """Private, still ungraded copies of the nodes, less the blank ones."""
    for node in nodes:
        if not isinstance(node, NodeWithScore):
            raise TypeError(f"Expected NodeWithScore objects, got {type(node).__name__}; use NodeWithScore(node=...).")
    return [
        Graded(copy_of(node), text, Grade(None, "" if text.strip() else "it has no text"), grader.thresholds)
        for node in nodes
        if (text := text_of(node)).strip() or is_media(node)
    ]


def readable(admitted: Sequence[Graded]) -> list[NodeWithScore]:
    """What a grader is shown: further copies of the nodes that have text."""
    return [copy_of(g.node) for g in admitted if g.text.strip()]


async def grade(
    calls: Calls, trace: Trace, grader: Grader, admitted: Sequence[Graded], stage: str, given: Given | None = None
) -> list[Graded]:
    """Grade all nodes that have text in one call, and note what went wrong."""
    if given is None:
        with trace.stage(stage):
            nodes = readable(admitted)
            grades: Sequence[Grade] = await ask_grader(calls, grader, trace.question, nodes) if nodes else []
    else:
        grades = given.grades
        trace.stages.append(Stage(stage, round(given.seconds, 6)))
    trace.warnings += [grade.warning for grade in grades if grade.warning]
    trace.warnings += [f"Could not grade: {grade.reason}" for grade in grades if grade.score is None]
    found = dict(zip((g for g in admitted if g.text.strip()), grades, strict=True))
    return [
        replace(g, grade=found[g], thresholds=found[g].thresholds or grader.thresholds) if g in found else g
        for g in admitted
    ]
