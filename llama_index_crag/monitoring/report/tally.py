"""One pass over a log, in memory that does not grow with it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date
from math import log
from typing import Any

from llama_index_crag.monitoring.report.counting import Counts
from llama_index_crag.monitoring.report.queries import AMBIGUOUS, INCORRECT, KINDS, SPENDING, STALE, Query, query_of
from llama_index_crag.monitoring.report.timeline import Timeline

MOST_TENANTS = 50
MOST_QUESTIONS = 1500
_MOST_DOCUMENTS, _MOST_STAGES = 1000, 30
_STEP, _SHORTEST = 1.04, 1e-4


class Tally:
    """The sums behind one view of the page."""

    def __init__(self, questions: int = MOST_QUESTIONS // 3) -> None:
        self.requests = self.refused = self.shadow = self.searches = self.without_text = 0
        self.first, self.last = date.max.toordinal(), 1
        self.kinds = [0] * len(KINDS)
        self.timeline = Timeline()
        self.gaps = Counts(questions)
        self.stale = Counts(_MOST_DOCUMENTS)
        self.spending = [0.0] * len(SPENDING)
        self.timings: dict[str, Counter[int]] = {"": Counter()}

    def add(self, query: Query) -> None:
        self.requests += 1
        self.refused += query.refused
        self.shadow += query.shadow
        self.searches += query.searches
        self.first, self.last = min(self.first, query.day), max(self.last, query.day)
        for place, amount in enumerate(query.spending):
            self.spending[place] += amount
        for name, seconds in query.timings.items():
            if name not in self.timings and len(self.timings) <= _MOST_STAGES:
                self.timings[name] = Counter()
            if name in self.timings:
                self.timings[name][round(log(max(seconds, _SHORTEST), _STEP))] += 1
        for document, reason in query.stale.items():
            self.stale.add(document, document, query.kind == STALE, [reason])
        if query.kind is not None:
            self.kinds[query.kind] += 1
            self.timeline.add(query.hour, query.kind)
        if query.kind in (AMBIGUOUS, INCORRECT):
            if query.question:
                self.gaps.add(query.question.casefold().rstrip("?!. "), query.question, query.refused, query.pages)
            else:
                self.without_text += 1

    def seconds(self, stage: str, quantile: float) -> float:
        """The time that this share of the stage's runs kept to, within 2%."""
        steps = self.timings[stage]
        left = quantile * steps.total()
        for step in sorted(steps):
            if (left := left - steps[step]) <= 0:
                return _STEP**step
        return 0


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
    tallies = Tallies()
    for record in records:
        if (query := query_of(record)) is None:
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
