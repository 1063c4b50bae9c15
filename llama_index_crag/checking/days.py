"""The dates in running text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_STEMS = [name[:3] for name in MONTHS]
_MONTH = "|".join(name.title() for name in (*MONTHS, "sept", *_STEMS))
_DAY = r"[0-3]?\d(?!\d|[.,:]\d{1,3}\b)"
_DATE = re.compile(
    r"\b(?P<iso>\d{4}[-/][01]?\d[-/][0-3]?\d)(?!\d)|\b(?P<figures>[0-3]?\d[./-][0-3]?\d[./-]\d{4})\b"
    rf"|\b(?:(?P<before>{_DAY})(?:st|nd|rd|th)?\s(?:of\s)?)?(?P<month>{_MONTH})\b\.?"
    rf"(?(before)|(?:\s(?:the\s)?(?P<after>{_DAY})(?:st|nd|rd|th)?)?)(?:\s?,?\s?(?:of\s)?(?P<year>\d{{4}})\b)?"
)
Day = tuple[int, int, int]
"""Year, month and day; 0 for a part that is not given."""


@dataclass(frozen=True)
class Date:
    start: int
    end: int
    readings: tuple[Day, ...]


def dates(text: str) -> Iterator[Date]:
    """A month with neither day nor year is left to be read as a name."""
    for found in _DATE.finditer(text):
        if figures := found["iso"] or found["figures"]:
            a, b, c = map(int, re.findall(r"\d+", figures))
            readings = [(a, b, c)] if found["iso"] else [(c, b, a), (c, a, b)]
        else:
            year, day = int(found["year"] or 0), int(found["before"] or found["after"] or 0)
            readings = [(year, _STEMS.index(found["month"][:3].lower()) + 1, day)] if year or day else []
        if readings := [reading for reading in readings if 1 <= reading[1] <= len(MONTHS)]:
            yield Date(*found.span(), tuple(readings))
