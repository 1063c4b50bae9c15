"""Summing a log for the report, in memory that does not grow with the log."""

import heapq
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from math import log
from typing import Any, NamedTuple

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
MOST_QUESTIONS = 1500
_MOST_DOCUMENTS, _MOST_STAGES = 1000, 30
_STEP, _SHORTEST = 1.04, 1e-4
_MOST_PERIODS = 1024
_WIDER_PERIOD = {1: 6, 6: 24, 24: 168}
_MOST_DETAILS = 5
_VERDICTS = {"correct": COVERED, "ambiguous": UNSURE, "incorrect": GAP}
_PARTIAL = "answered_in_part"
_OUTCOMES = {"answered_from_documents": COVERED, "answered_from_fallback": GAP, _PARTIAL: GAP, "refused": GAP}
_GRADED_REQUESTS = ("fact", "broad")
_LONGEST_TEXT, _LONGEST_URL = 300, 1000
_WEB = re.compile(r"https?://\S+", re.IGNORECASE | re.ASCII)
_NOTICEABLE_WAIT = 0.01
"""Seconds. Even an idle queue takes a moment to pass."""
_EPOCH = datetime(1, 1, 1, tzinfo=UTC)


class LoggedLoad(NamedTuple):
    queue_depth: float
    waited: float
    service: str
    unread_windows: float


class LoggedQuery(NamedTuple):
    """What the report needs from one record, checked and cut to size."""

    day: date
    hour: int
    """Hours since the start of the calendar, which was a Monday."""
    tenant: str
    kind: int | None
    """A place in KINDS, or None for a request that passed through, failed, or has neither grades nor an outcome."""
    outcome: str
    refused: bool
    shadow: bool
    question: str
    nearest: str
    """The retrieved document with the best grade."""
    pages: tuple[str, ...]
    """The web pages that were graded Correct."""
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


@dataclass(slots=True)
class Counted:
    """A question or a document. It is marked when the question was refused, or when no fresh document answered."""

    text: str
    weight: int = 0
    """How many occurrences this stands for: its own, and those of the rare texts that it displaced."""
    seen: int = 0
    marked: int = 0
    details: dict[str, int] = field(default_factory=dict)
    """How often each web page answered the question, or each reason made the document stale."""
    nearest: dict[str, int] = field(default_factory=dict)
    """How often each document came nearest to answering the question."""

    @property
    def marked_weight(self) -> float:
        return self.weight * self.marked / self.seen


class Counts:
    """Exact up to `capacity` distinct keys, and then a weighted sample that keeps the frequent ones.

    The two lightest entries merge into one of them, drawn in proportion to weight. So the sum over any group of keys,
    such as a topic of many questions that were each asked once, stays right on average.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.entries: dict[str, Counted] = {}
        self.sampled = False
        self._random = random.Random(0)

    def add(self, key: str, text: str, marked: bool, details: Iterable[str], nearest: str = "") -> None:
        if (entry := self.entries.get(key)) is None:
            if len(self.entries) >= 2 * self.capacity:
                self.shrink(self.capacity)
            entry = self.entries[key] = Counted(text)
        entry.weight += 1
        entry.seen += 1
        entry.marked += marked
        _count_details(entry.details, details)
        _count_details(entry.nearest, [nearest] if nearest else [])

    def most_marked(self, count: int) -> list[Counted]:
        return sorted(self.entries.values(), key=lambda each: (-each.marked_weight, -each.weight, each.text))[:count]

    def shrink(self, size: int) -> None:
        if len(self.entries) <= size:
            return
        self.sampled = True
        heap = [(entry.weight, place, key) for place, (key, entry) in enumerate(self.entries.items())]
        heapq.heapify(heap)
        while len(heap) > size:
            kept, lost = heapq.heappop(heap), heap[0]
            weight = kept[0] + lost[0]
            if self._random.random() * weight >= kept[0]:
                kept, lost = lost, kept
            heapq.heapreplace(heap, (weight, kept[1], kept[2]))
            self.entries[kept[2]].weight = weight
            del self.entries[lost[2]]


def _count_details(counts: dict[str, int], details: Iterable[str]) -> None:
    """Once there are a few, a new one displaces the rarest."""
    for detail in details:
        if detail not in counts and len(counts) >= _MOST_DETAILS:
            del counts[Counter(counts).most_common()[-1][0]]
        counts[detail] = counts.get(detail, 0) + 1


class Timeline:
    """`periods` maps the first hour of each period that had a judged request to its counts, in the order of KINDS."""

    def __init__(self, hours: int = 1) -> None:
        self.hours = hours
        self.periods: dict[int, list[int]] = {}

    def add(self, hour: int, kind: int) -> None:
        self._counts(hour)[kind] += 1
        if len(self.periods) > _MOST_PERIODS:
            wider = self.within(_MOST_PERIODS)
            self.hours, self.periods = wider.hours, wider.periods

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


class Spread:
    """How some amounts are spread, in memory that does not grow with their number."""

    def __init__(self) -> None:
        self._steps: Counter[int] = Counter()
        self.most = 0.0

    def add(self, amount: float) -> None:
        self._steps[round(log(max(amount, _SHORTEST), _STEP))] += 1
        self.most = max(self.most, amount)

    def total(self) -> int:
        return self._steps.total()

    def quantile(self, share: float) -> float:
        """The amount that this share of all amounts did not exceed, to within 2%."""
        left = share * self.total()
        for step in sorted(self._steps):
            if (left := left - self._steps[step]) <= 0:
                return min(_STEP**step, self.most)
        return 0


class LoadTally:
    """How the local models coped with the requests that asked them."""

    def __init__(self) -> None:
        self.stepped_down = self.shed = self.partly_read = 0
        self.depths, self.waits = Spread(), Spread()

    def add(self, load: LoggedLoad) -> None:
        self.stepped_down += load.service == "stepped_down"
        self.shed += load.service == "shed"
        self.partly_read += load.unread_windows > 0
        self.depths.add(load.queue_depth)
        self.waits.add(load.waited)

    @property
    def is_notable(self) -> bool:
        has_queued = self.depths.most > 0 or self.waits.most >= _NOTICEABLE_WAIT
        return has_queued or any((self.stepped_down, self.shed, self.partly_read))


class Tally:
    """The sums behind one view of the page."""

    def __init__(self, questions: int = MOST_QUESTIONS // 3) -> None:
        self.requests = self.refused = self.shadow = self.searches = self.without_text = self.without_outcome = 0
        self.partial = 0
        self.first, self.last = date.max, date.min
        self.kinds = [0] * len(KINDS)
        self.timeline = Timeline()
        self.gaps = Counts(questions)
        self.unsure = Counts(questions // 3)
        self.stale = Counts(_MOST_DOCUMENTS)
        self.spending = [0.0] * len(SPENDING)
        self.timings: dict[str, Spread] = defaultdict(Spread)
        self.load = LoadTally()
        self.sampled_out = self.dropped = 0

    def add(self, query: LoggedQuery) -> None:
        self.requests += 1
        self.refused += query.refused
        self.partial += query.outcome == _PARTIAL
        self.shadow += query.shadow
        self.searches += query.searches
        self.sampled_out += query.sampled_out
        self.dropped += query.dropped
        if query.load:
            self.load.add(query.load)
        self.first, self.last = min(self.first, query.day), max(self.last, query.day)
        for place, amount in enumerate(query.spending):
            self.spending[place] += amount
        for name, seconds in query.timings.items():
            if name in self.timings or len(self.timings) <= _MOST_STAGES:
                self.timings[name].add(seconds)
        for document, reason in query.stale.items():
            self.stale.add(document, document, query.kind == STALE, [reason])
        if query.kind is not None:
            self.kinds[query.kind] += 1
            self.timeline.add(query.hour, query.kind)
            self.without_outcome += not query.outcome
        if query.kind in (GAP, UNSURE) and query.question:
            key, counts = query.question.casefold().rstrip("?!. "), self.gaps if query.kind == GAP else self.unsure
            counts.add(key, query.question, query.refused, query.pages, query.nearest)
        self.without_text += query.kind == GAP and not query.question

    def share(self, *kinds: int) -> str:
        """The percentage of the judged requests that are of these kinds."""
        judged = sum(self.kinds)
        return f"{sum(self.kinds[kind] for kind in kinds) / judged:.0%}" if judged else "–"

    @property
    def coverage(self) -> str:
        """The share that the documents cover. It is a range, since each unsure request may be covered or not."""
        return " to ".join(dict.fromkeys((self.share(COVERED), self.share(COVERED, UNSURE))))

    def seconds(self, stage: str, quantile: float) -> float:
        """The time in this stage that this share of the requests did not exceed, to within 2%."""
        return self.timings[stage].quantile(quantile)


@dataclass
class Tallies:
    everyone: Tally = field(default_factory=lambda: Tally(MOST_QUESTIONS))
    tenants: dict[str, Tally] = field(default_factory=dict)
    """The first MOST_TENANTS in the log."""
    others: Tally = field(default_factory=Tally)
    unreadable: int = 0
    left_out: set[str] = field(default_factory=set)
    """In a report on one tenant, the first MOST_TENANTS of the rest."""


def tally(records: Iterable[Mapping[str, Any]], tenant: str | None = None) -> Tallies:
    """Sum the records for everyone and for each tenant, or for `tenant` alone."""
    tallies = Tallies()
    for record in records:
        if (query := _read_query(record)) is None:
            tallies.unreadable += 1
        elif tenant is None:
            tallies.everyone.add(query)
            if query.tenant not in tallies.tenants and len(tallies.tenants) < MOST_TENANTS:
                tallies.tenants[query.tenant] = Tally()
            tallies.tenants.get(query.tenant, tallies.others).add(query)
        elif query.tenant == tenant:
            tallies.everyone.add(query)
        elif len(tallies.left_out) < MOST_TENANTS:
            tallies.left_out.add(query.tenant)
    return tallies


def _read_query(record: Mapping[str, Any]) -> LoggedQuery | None:
    """Returns None if a field is missing or of the wrong kind."""
    try:
        time = datetime.fromisoformat(record["time"])
        time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
        failed = bool(record.get("failure"))
        is_question = not failed and record.get("request", "fact") in _GRADED_REQUESTS
        grades, outcome = record.get("grades") or (), _outcome_of(record)
        best = max(grades, key=lambda grade: float(grade.get("score") or 0), default=None)
        hops, usage, tenant = record.get("hops") or (), record.get("usage") or {}, record.get("tenant")
        urls = (g.get("url") or "" for hop in hops for g in hop.get("grades", ()) if g.get("verdict") == "correct")
        unseen = record.get("unseen") or {}
        timings = {"": _checked_amount(record["seconds"])}
        for stage in record.get("stages") or ():
            name = _shortened(stage["name"]) or "unnamed"
            timings[name] = timings.get(name, 0) + _checked_amount(stage["seconds"])
        return LoggedQuery(
            day=time.date(),
            hour=(time - _EPOCH).days * 24 + time.hour,
            tenant="" if tenant is None else str(tenant),
            kind=_kind_of(record, outcome) if is_question else None,
            outcome=outcome,
            refused=bool(record.get("refused")) and not failed,
            shadow=bool(record.get("shadow")),
            question=_shortened(record.get("question") or ""),
            nearest=_document_of(best) if best else "",
            pages=tuple(dict.fromkeys(u for u in urls if len(u) <= _LONGEST_URL and _WEB.fullmatch(showable(u)))),
            stale={
                _document_of(g): "" if g["stale"] is True else _shortened(g["stale"]) for g in grades if g.get("stale")
            },
            searches=len(hops),
            spending=tuple(_checked_amount(usage.get(key) or 0) for key in SPENDING),
            timings=timings,
            load=_read_load(record["load"]) if record.get("load") else None,
            sampled_out=int(_checked_amount(unseen.get("sampled_out", 0))),
            dropped=int(_checked_amount(unseen.get("dropped", 0))),
        )
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        return None


def _read_load(load: Mapping[str, Any]) -> LoggedLoad:
    depth, waited, unread = (_checked_amount(load.get(key, 0)) for key in ("queue_depth", "waited", "unread_windows"))
    return LoggedLoad(depth, waited, load.get("service", "full"), unread)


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
