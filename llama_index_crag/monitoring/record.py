"""The record of one query, as sinks get it."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import repeat
from typing import TYPE_CHECKING, Any

from llama_index_crag.codec import to_plain

if TYPE_CHECKING:  # Reading a log must not wait for LlamaIndex to load.
    from llama_index_crag.correction.record import Correction, Hop, NodeGrade, Original

FORMAT = 1
Record = dict[str, Any]


def record_of(correction: "Correction", *, text: bool = False, answer: str | None = None, failure: str = "") -> Record:
    """JSON-safe values. Without `text`, nothing that could quote a question, a passage or an answer.

    `failure` is the class name of the exception that ended the query, or "abandoned" for a stream not read to its end.
    """
    c = correction
    originals: Iterator[Original | None] = iter(c.originals) if c.originals else repeat(None)
    record = {
        "format": FORMAT,
        "id": c.id,
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "tenant": c.tenant,
        "shadow": c.shadow,
        "request": c.request.value,
        "verdict": c.verdict.value,
        "final_verdict": c.final_verdict.value,
        "confidence": c.confidence,
        "refused": c.refused,
        "ungraded": c.ungraded,
        "stale": c.stale,
        "failure": failure,
        "thresholds": c.thresholds and {key: float(value) for key, value in to_plain(c.thresholds).items()},
        "grades": [_grade(grade, next(originals), text) for grade in c.grades],
        "hops": [_hop(hop, originals, text) for hop in c.hops],
        "usage": to_plain(c.usage),
        "stages": to_plain(c.stages),
        "seconds": c.seconds,
    }
    if c.action:
        record["action"] = c.action
    if c.unsupported:
        record["unsupported"] = len(c.unsupported)
    if text:
        record |= {"question": c.question, "warnings": list(c.warnings)}
        if c.unsupported:
            record["unsupported_sentences"] = list(c.unsupported)
        if c.message:
            record["message"] = c.message
        if answer is not None:
            record["answer"] = answer
    return record


def _grade(grade: "NodeGrade", original: "Original | None", text: bool) -> Record:
    record: Record = {
        "source_id": grade.source_id,
        "document": (original and original.file_name) or grade.title,
        "score": grade.score,
        "verdict": to_plain(grade.verdict),
        "stale": grade.stale,
        "size": grade.size,
        "kept": grade.kept,
    }
    if text:
        record |= {"title": grade.title, "reason": grade.reason, "text": original.text if original else ""}
    return record


def _hop(hop: "Hop", originals: Iterator["Original | None"], text: bool) -> Record:
    record = {
        "source": hop.source,
        "outcome": hop.outcome.value,
        "attempts": hop.attempts,
        "cached": hop.cached,
        "credits": hop.credits,
        "breaker": hop.breaker,
        "budget_left": hop.budget_left,
        "blocked": hop.blocked,
        "grades": [
            _grade(grade, original, text) | {"url": original.url if original else ""}
            for grade, original in zip(hop.grades, originals, strict=False)
        ],
    }
    return record | {"query": hop.query, "error": hop.error} if text else record
