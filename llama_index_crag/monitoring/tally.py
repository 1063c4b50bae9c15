"""Summing a log for the report."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from llama_index_crag.monitoring.log import is_fully_graded
from llama_index_crag.monitoring.pages import showable

KINDS = ("Covered", "Unsure", "Gap", "Stale")
"""What a request shows about the documents. `_kind_of` decides."""
COVERED, UNSURE, GAP, STALE = range(4)
SPENDING = {
    "llm_calls": "LLM calls",
    "prompt_tokens": "Prompt tokens",
    "completion_tokens": "Completion tokens",
    "credits": "Search credits",
    "grade_cache_hits": "Grades from the cache",
    "timeouts": "Timeouts",
}
MOST_TENANTS = 50
_MOST_STAGES = 30
_MOST_PERIODS = 1024
_WIDER_PERIOD = {1: 6, 6: 24, 24: 168}
_VERDICTS = {"correct": COVERED, "ambiguous": UNSURE, "incorrect": GAP}
_PARTIAL = "answered_in_part"
_OUTCOMES = {"answered_from_documents": COVERED, "answered_from_fallback": GAP, _PARTIAL: GAP, "refused": GAP}
_GRADED_REQUESTS = ("fact", "broad")
_LONGEST_TEXT = 300
_LONGEST_URL = 1000
_WEB = re.compile(r"https?://\S+", re.IGNORECASE | re.ASCII)
_NOTICEABLE_WAIT = 0.01
"""Seconds. Even an idle queue takes a moment to pass."""
_EPOCH = datetime(1, 1, 1, tzinfo=UTC)


class LoggedLoad(NamedTuple):
    queue_depth: float
    waited: float
    service: str
    unread_windows: float


class LoggedQuestion(NamedTuple):
    text: str
    refused: bool
    nearest: str
    """The retrieved document with the best grade."""
    pages: tuple[str, ...]
    """The web pages that were graded Correct."""


Questions = dict[str, list[LoggedQuestion]]
"""Each time that a question was asked, under its words in lower case."""


class LoggedQuery(NamedTuple):
    """What the report needs from one record, checked and cut to size."""

    day: date
    hour: int
    """Hours since the start of the calendar, which was a Monday."""
    tenant: str
    kind: int | None
    """A place in KINDS, or None for a request that passed through, failed, or has neither grades nor an outcome."""
    outcome: str
    shadow: bool
    question: LoggedQuestion
    stale: Mapping[str, str]
    """The reason why each stale document is out of date."""
    searches: int
    spending: tuple[float, ...]
    timings: Mapping[str, float]
    """Seconds by stage, and under "" for the whole correction."""
    load: LoggedLoad | None
    sampled_out: int
    dropped: int
    """This and `sampled_out` count the queries that shadow mode left out since the tenant's last record."""


class Timeline:
    """`periods` maps the first hour of each period that had a judged request to its counts, in the order of KINDS."""

    def __init__(self, hours: int = 1) -> None:
        self.hours = hours
        self.periods: dict[int, list[int]] = {}

    def add(self, hour: int, kind: int) -> None:
        self._counts(hour)[kind] += 1
        if len(self.periods) > _MOST_PERIODS:
            wider = self.within(_MOST_PERIODS)
            self.hours = wider.hours
            self.periods = wider.periods

    def within(self, most: int) -> "Timeline":
        """The same counts in at most `most` periods."""
        if len(self.periods) <= most:
            return self
        wider = Timeline(_WIDER_PERIOD.get(self.hours, self.hours * 2))
        for hour, counts in self.periods.items():
            total = wider._counts(hour)
            total[:] = map(sum, zip(total, counts, strict=True))
        return wider.within(most)

    def label(self, hour: int) -> str:
        start = datetime.min + timedelta(hours=hour)
        return start.isoformat(" ", "minutes") if self.hours < 24 else start.date().isoformat()

    @property
    def unit(self) -> str:
        named = {1: "hour", 6: "6 hours", 24: "day", 168: "week"}
        return named.get(self.hours, f"{self.hours // 168} weeks")

    def _counts(self, hour: int) -> list[int]:
        return self.periods.setdefault(hour - hour % self.hours, [0] * len(KINDS))


@dataclass
class LoadTally:
    """How the local models coped with the requests that asked them."""

    stepped_down: int = 0
    shed: int = 0
    partly_read: int = 0
    depths: list[float] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)

    def add(self, load: LoggedLoad) -> None:
        self.stepped_down += load.service == "stepped_down"
        self.shed += load.service == "shed"
        self.partly_read += load.unread_windows > 0
        self.depths.append(load.queue_depth)
        self.waits.append(load.waited)

    @property
    def is_notable(self) -> bool:
        has_queued = any(self.depths) or max(self.waits, default=0) >= _NOTICEABLE_WAIT
        return has_queued or any((self.stepped_down, self.shed, self.partly_read))


@dataclass
class StaleDocument:
    retrieved: int = 0
    unanswered: int = 0
    """How often no fresh document answered in its place."""
    reason: str = ""


class Tally:
    """The sums behind one view of the page."""

    def __init__(self) -> None:
        self.requests = self.refused = self.partial = self.shadow = self.searches = 0
        self.without_text = self.without_outcome = self.sampled_out = self.dropped = 0
        self.first = date.max
        self.last = date.min
        self.kinds = [0] * len(KINDS)
        self.timeline = Timeline()
        self.gaps: Questions = defaultdict(list)
        self.unsure: Questions = defaultdict(list)
        self.stale: dict[str, StaleDocument] = defaultdict(StaleDocument)
        self.spending = [0.0] * len(SPENDING)
        self.timings: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self.load = LoadTally()

    def add(self, query: LoggedQuery) -> None:
        self.requests += 1
        self.refused += query.question.refused
        self.partial += query.outcome == _PARTIAL
        self.shadow += query.shadow
        self.searches += query.searches
        self.sampled_out += query.sampled_out
        self.dropped += query.dropped
        if query.load:
            self.load.add(query.load)
        self.first = min(self.first, query.day)
        self.last = max(self.last, query.day)
        for place, amount in enumerate(query.spending):
            self.spending[place] += amount
        for name, seconds in query.timings.items():
            if name in self.timings or len(self.timings) <= _MOST_STAGES:
                self.timings[name].append(seconds)
        for name, reason in query.stale.items():
            self.stale[name].retrieved += 1
            self.stale[name].unanswered += query.kind == STALE
            self.stale[name].reason = reason
        if query.kind is not None:
            self.kinds[query.kind] += 1
            self.timeline.add(query.hour, query.kind)
            self.without_outcome += not query.outcome
        if not query.question.text:
            self.without_text += query.kind == GAP
        elif query.kind in (GAP, UNSURE):
            questions = self.gaps if query.kind == GAP else self.unsure
            questions[query.question.text.casefold().rstrip("?!. ")].append(query.question)

    def share(self, *kinds: int) -> str:
        """The percentage of the judged requests that are of these kinds."""
        judged = sum(self.kinds)
        return f"{sum(self.kinds[kind] for kind in kinds) / judged:.0%}" if judged else "–"

    @property
    def coverage(self) -> str:
        """The share that the documents cover. It is a range, since each unsure request may be covered or not."""
        return " to ".join(dict.fromkeys((self.share(COVERED), self.share(COVERED, UNSURE))))

    def stalest(self) -> list[tuple[str, StaleDocument]]:
        """The stale documents by name, with those that are most in need of an update first."""
        return sorted(self.stale.items(), key=lambda item: (-item[1].unanswered, -item[1].retrieved, item[0]))


def quantile(amounts: Sequence[float], share: float) -> float:
    """The amount that this share of all amounts did not exceed."""
    return float(np.quantile(amounts, share, method="inverted_cdf"))


@dataclass
class Tallies:
    everyone: Tally = field(default_factory=Tally)
    tenants: dict[str, Tally] = field(default_factory=dict)
    """The first MOST_TENANTS in the log."""
    others: Tally = field(default_factory=Tally)
    unreadable: int = 0
    left_out: set[str] = field(default_factory=set)
    """In a report on one tenant, the others."""


def tally(records: Iterable[Mapping[str, Any]], tenant: str | None = None) -> Tallies:
    """Sum the records for everyone and for each tenant, or for `tenant` alone."""
    tallies = Tallies()
    for record in records:
        try:
            query = _read_query(record)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):  # A field is missing or malformed.
            tallies.unreadable += 1
            continue
        if tenant is None:
            tallies.everyone.add(query)
            if query.tenant not in tallies.tenants and len(tallies.tenants) < MOST_TENANTS:
                tallies.tenants[query.tenant] = Tally()
            tallies.tenants.get(query.tenant, tallies.others).add(query)
        elif query.tenant == tenant:
            tallies.everyone.add(query)
        else:
            tallies.left_out.add(query.tenant)
    return tallies


def _read_query(record: Mapping[str, Any]) -> LoggedQuery:
    time = datetime.fromisoformat(record["time"])
    time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    is_question = not record.get("failure") and record.get("request", "fact") in _GRADED_REQUESTS
    outcome = _outcome_of(record)
    usage = record.get("usage") or {}
    unseen = record.get("unseen") or {}
    timings = {"": _checked_amount(record["seconds"])}
    for stage in record.get("stages") or ():
        name = _shortened(stage["name"]) or "unnamed"
        timings[name] = timings.get(name, 0) + _checked_amount(stage["seconds"])
    stale = {_document_of(grade): grade["stale"] for grade in record.get("grades") or () if grade.get("stale")}
    return LoggedQuery(
        day=time.date(),
        hour=(time - _EPOCH).days * 24 + time.hour,
        tenant="" if record.get("tenant") is None else str(record["tenant"]),
        kind=_kind_of(record, outcome) if is_question else None,
        outcome=outcome,
        shadow=bool(record.get("shadow")),
        question=_read_question(record),
        stale={name: "" if reason is True else _shortened(reason) for name, reason in stale.items()},
        searches=len(record.get("hops") or ()),
        spending=tuple(_checked_amount(usage.get(key) or 0) for key in SPENDING),
        timings=timings,
        load=_read_load(record["load"]) if record.get("load") else None,
        sampled_out=int(_checked_amount(unseen.get("sampled_out", 0))),
        dropped=int(_checked_amount(unseen.get("dropped", 0))),
    )


def _read_question(record: Mapping[str, Any]) -> LoggedQuestion:
    best = max(record.get("grades") or (), key=lambda grade: float(grade.get("score") or 0), default=None)
    results = (grade for hop in record.get("hops") or () for grade in hop.get("grades", ()))
    urls = dict.fromkeys(grade.get("url") or "" for grade in results if grade.get("verdict") == "correct")
    return LoggedQuestion(
        text=_shortened(record.get("question") or ""),
        refused=bool(record.get("refused")) and not record.get("failure"),
        nearest=_document_of(best) if best else "",
        pages=tuple(url for url in urls if len(url) <= _LONGEST_URL and _WEB.fullmatch(showable(url))),
    )


def _read_load(load: Mapping[str, Any]) -> LoggedLoad:
    return LoggedLoad(
        queue_depth=_checked_amount(load.get("queue_depth", 0)),
        waited=_checked_amount(load.get("waited", 0)),
        service=load.get("service", "full"),
        unread_windows=_checked_amount(load.get("unread_windows", 0)),
    )


def _outcome_of(record: Mapping[str, Any]) -> str:
    """How the question ended, or "" if the record does not say."""
    if (outcome := record.get("outcome")) in _OUTCOMES:
        return str(outcome)
    if not record.get("refused") or record.get("shadow"):
        return ""
    # Older logs have no outcomes. In them, a refusal in spite of evidence came from the generator.
    groups = [record, *(record.get("hops") or ())]
    has_evidence = any(grade.get("kept") for group in groups for grade in group.get("grades") or ())
    return "refused" if has_evidence or record["verdict"] == "correct" else ""


def _kind_of(record: Mapping[str, Any], outcome: str) -> int | None:
    """The outcome decides where there is one, and otherwise the verdict."""
    by_verdict = _VERDICTS[record["verdict"]]
    # A hurried verdict also chose the evidence. So under load an outcome counts only if the generator got every node.
    if not is_fully_graded(record) and (not record.get("ungraded") or record.get("refused_by") == "grader"):
        return None
    if record.get("stale"):
        found_fresh_document = _OUTCOMES.get(outcome) == COVERED and record.get("final_verdict") == "correct"
        return COVERED if found_fresh_document else STALE
    # A refusal by the policy or by an error says nothing of the documents, since no generator read them.
    if outcome and record.get("refused_by") not in ("policy", "error"):
        return _OUTCOMES[outcome]
    return None if record.get("ungraded") else by_verdict


def _document_of(grade: Mapping[str, Any]) -> str:
    return _shortened(grade.get("document") or grade.get("source_id") or "")


def _shortened(text: str) -> str:
    return " ".join(text[:_LONGEST_TEXT].split())


def _checked_amount(value: float) -> float:
    if not 0 <= value < 1e15:
        raise ValueError(value)
    return value
