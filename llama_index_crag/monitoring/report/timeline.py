"""Verdicts by period, in periods that widen as the log grows."""

from datetime import datetime, timedelta

from llama_index_crag.monitoring.report.queries import KINDS

_MOST_PERIODS = 1024
_WIDER = {1: 6, 6: 24, 24: 168}


class Timeline:
    """`periods` maps the first hour of each period that had a graded request to its counts, in the order of KINDS."""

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
        wider = Timeline(_WIDER.get(self.hours, self.hours * 2))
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
