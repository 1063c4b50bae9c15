"""Refining graded nodes: which of their text reaches the generator."""

from collections.abc import Sequence

from llama_index_crag.calls import Calls
from llama_index_crag.correction.graded import Graded
from llama_index_crag.correction.trace import Evidence, Trace
from llama_index_crag.graders.base import Grader
from llama_index_crag.keys import describe
from llama_index_crag.nodes import is_media
from llama_index_crag.request import RequestKind
from llama_index_crag.strips import Kept, Passage, Refiner, score_by_overlap


async def refine(
    calls: Calls, trace: Trace, refiner: Refiner, grader: Grader, groups: Sequence[Sequence[Graded]]
) -> Evidence:
    """Strips are chosen within each group, so that the web cannot crowd out local text. The budget spans them all."""

    def score(passages: Sequence[Passage]) -> list[list[float]]:
        try:
            scores = grader.score_strips(trace.question, passages)
            if [len(row) for row in scores] != [len(passage.strips) for passage in passages]:
                raise TypeError(f"{type(grader).__name__}.score_strips must return one score for each strip")
        except Exception as error:
            trace.warnings.append(f"Word overlap chose the strips, because the grader failed: {describe(error)}")
            return score_by_overlap(trace.question, passages)
        return scores

    def work() -> Evidence:
        lightly, subjects = trace.request.kind is RequestKind.BROAD, trace.request.subjects
        kept: list[Kept] = []
        for group in filter(None, groups):
            kept += refiner.choose([g.passage for g in group], score, lightly=lightly, subjects=subjects)
        fitted = refiner.fit([g.passage for g in graded], kept)
        return {
            g: [(0, len(g.text))] if is_media(g.node) else k.spans
            for g, k in zip(graded, fitted, strict=True)
            if k.spans or is_media(g.node)
        }

    graded = [g for group in groups for g in group]
    if not graded:
        return {}
    with trace.stage("refine"):
        return await calls.compute(work)
