"""What the report needs from one logged record, checked and cut to size."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from llama_index_crag.monitoring.report.markup import is_web_address

KINDS = ("Correct", "Ambiguous", "Incorrect", "Stale")
CORRECT, AMBIGUOUS, INCORRECT, STALE = range(4)
SPENDING = {
    "llm_calls": "LLM calls",
    "prompt_tokens": "Prompt tokens",
    "completion_tokens": "Completion tokens",
    "credits": "Search credits",
    "grade_cache_hits": "Grades from the cache",
    "timeouts": "Timeouts",
}
_VERDICTS = {"correct": CORRECT, "ambiguous": AMBIGUOUS, "incorrect": INCORRECT}
_GRADED_REQUESTS = ("fact", "broad")
_LONGEST_TEXT, _LONGEST_URL = 300, 1000
_EPOCH = datetime(1, 1, 1, tzinfo=UTC)


class Query(NamedTuple):
    day: int
    """As `date.toordinal` counts."""
    hour: int
    """Since the start of the calendar, a Monday."""
    tenant: str
    kind: int | None
    """A place in KINDS, or None for a request that passed through, failed or could not be graded."""
    refused: bool
    shadow: bool
    question: str
    pages: tuple[str, ...]
    """The web pages that were graded Correct."""
    stale: Mapping[str, str]
    """Why each stale document is."""
    searches: int
    spending: tuple[float, ...]
    timings: Mapping[str, float]
    """Seconds by stage, and under "" for the whole correction."""


def query_of(record: Mapping[str, Any]) -> Query | None:
    """None if a field is missing or of the wrong kind."""
    try:
        time = datetime.fromisoformat(record["time"])
        time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
        failed = bool(record.get("failure"))
        graded = not (failed or record.get("ungraded")) and record.get("request", "fact") in _GRADED_REQUESTS
        hops, usage, tenant = record.get("hops") or (), record.get("usage") or {}, record.get("tenant")
        urls = (g.get("url") or "" for hop in hops for g in hop.get("grades", ()) if g.get("verdict") == "correct")
        timings = {"": _amount(record["seconds"])}
        for stage in record.get("stages") or ():
            name = _short(stage["name"]) or "unnamed"
            timings[name] = timings.get(name, 0) + _amount(stage["seconds"])
        return Query(
            day=time.toordinal(),
            hour=(time - _EPOCH).days * 24 + time.hour,
            tenant="" if tenant is None else str(tenant),
            kind=None if not graded else STALE if record.get("stale") else _VERDICTS[record["verdict"]],
            refused=bool(record.get("refused")) and not failed,
            shadow=bool(record.get("shadow")),
            question=_short(record.get("question") or ""),
            pages=tuple(dict.fromkeys(url for url in urls if len(url) <= _LONGEST_URL and is_web_address(url))),
            stale={
                _short(g.get("document") or g["source_id"]): _short(g["stale"]) if g["stale"] is not True else ""
                for g in record.get("grades") or ()
                if g.get("stale")
            },
            searches=len(hops),
            spending=tuple(_amount(usage.get(key) or 0) for key in SPENDING),
            timings=timings,
        )
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        return None


def _short(text: str) -> str:
    return " ".join(text[:_LONGEST_TEXT].split())


def _amount(value: float) -> float:
    if not 0 <= value < 1e15:
        raise ValueError(value)
    return value
