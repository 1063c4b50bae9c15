"""What the span of each step says. Each function takes the step's result, and then its arguments.

Sizes are in characters. OpenTelemetry takes only plain strings and numbers, hence `str` and `float`.
"""

from collections.abc import Mapping, Sequence

from llama_index_crag.correction.record import Correction, Hop, Ruling
from llama_index_crag.correction.run import Ending, Graded, Run
from llama_index_crag.runtime.nodes import text_of
from llama_index_crag.runtime.tracing import Attributes, Description
from llama_index_crag.strips import Kept, recompose


def describe_correction(_: None, run: Run, *given: object, **named: object) -> Description:
    spans = [span for shown in run.evidence.shown.values() for span in shown.spans]
    attributes: Attributes = {
        "id": run.id,
        "shadow": run.shadow,
        "request": str(run.request.kind),
        **_verdict_of(run.ruling),
        "final_verdict": str(run.final_verdict),
        "refused": run.refused,
        "refused_by": run.ending.refused_by,
        "searches": len(run.searches),
        **_size_of(run.graded),
        "kept_nodes": len(run.nodes),
        "kept_characters": sum(end - start for start, end in spans),
        "warnings": len(run.warnings),
    }
    return Description(attributes, {"question": run.asked, "evidence": [text_of(node) for node in run.nodes]})


def describe_grading(run: Run, group: Sequence[Graded], ruling: Ruling) -> Description:
    """The lists have one entry for each node that got a grade, in order."""
    scored = [(graded, graded.grade.score) for graded in group if graded.grade.score is not None]
    attributes: Attributes = {
        "grader": type(run.parts.grader).__name__,
        **_verdict_of(ruling),
        **_size_of(group),
        "ungraded_nodes": len(group) - len(scored),
        "scores": [float(score) for _, score in scored],
        "verdicts": [str(graded.verdict) for graded, _ in scored],
        "sizes": [len(graded.text) for graded, _ in scored],
    }
    return Description(attributes, {"reasons": [str(graded.grade.reason or "") for graded, _ in scored]})


def describe_search(searched: tuple[Hop, list[Graded]], *given: object, **named: object) -> Description:
    hop, results = searched
    attributes: Attributes = {
        "source": hop.source,
        "outcome": str(hop.outcome),
        **_size_of(results),
        "duplicates": hop.duplicates,
        "attempts": hop.attempts,
        "cached": hop.cached,
        "credits": float(hop.credits),
    }
    return Description(attributes, {"query": hop.query, "error": hop.error or None})


def describe_look(
    looked: tuple[Mapping[Graded, object], Mapping[Graded, Kept]], *given: object, **named: object
) -> Description:
    candidates, added = looked
    attributes: Attributes = {
        **_size_of(list(candidates)),
        "kept_nodes": len(added),
        "kept_characters": sum(end - start for kept in added.values() for start, end in kept.spans),
    }
    return Description(attributes, {})


def describe_refining(strips: Mapping[Graded, Kept], _: Run, group: Sequence[Graded], trim: bool) -> Description:
    kept = {graded: each.spans for graded, each in strips.items() if each.spans}
    attributes: Attributes = {
        **_size_of(group),
        "kept_nodes": len(kept),
        "kept_characters": sum(end - start for spans in kept.values() for start, end in spans),
    }
    return Description(attributes, {"strips": [recompose(graded.text, spans) for graded, spans in kept.items()]})


def describe_declining(ending: Ending, run: Run) -> Description:
    return Description({"action": ending.action or "refuse"}, {"message": ending.message or None})


def describe_batch(corrections: Sequence[Correction]) -> Description:
    return Description({"questions": len(corrections), "refusals": sum(each.refused for each in corrections)})


def _verdict_of(ruling: Ruling) -> Attributes:
    return {
        "verdict": str(ruling.verdict),
        "confidence": float(ruling.confidence),
        "ungraded": ruling.ungraded,
    }


def _size_of(group: Sequence[Graded]) -> Attributes:
    return {"nodes": len(group), "characters": sum(len(graded.text) for graded in group)}
