"""The numbers, years and dates in running text, however they are written."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

YEAR = re.compile(r"\b(?:1\d|20)\d\d\b")
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_IRREGULAR = {"first": 1, "second": 2, "third": 3, "fifth": 5, "eighth": 8, "ninth": 9, "twelfth": 12}
_CARDINALS = {w: n for n, w in enumerate(_SMALL.split())} | {w: 10 * n for n, w in enumerate(_TENS.split(), 2)}
_VALUES = _CARDINALS | {re.sub("y$", "ie", w) + "th": n for w, n in _CARDINALS.items()} | _IRREGULAR
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
_SHORT = {"k": 1e3, "m": 1e6, "mn": 1e6, "b": 1e9, "bn": 1e9, "tn": 1e12}
_LOOSE = {"half": (0.5, 50), "quarter": (0.25, 25), "twice": (2,), "both": (2,), "single": (1,), "once": (1,)}
_WORD = "|".join([*_VALUES, *_SCALES])
_NUMBER = re.compile(
    r"(?P<digits>\d{1,3}(?:[,\u00a0\u202f]\d{3}(?!\d)){1,6}(?:\.\d{1,9})?|\d{1,18}(?:[.,]\d{1,9})?|(?<![\w.])\.\d{1,9})"
    rf"(?:[ -]?(?P<scale>{'|'.join([*_SCALES, *_SHORT])})\b|(?:st|nd|rd|th)\b|(?::00)?(?P<clock> ?[ap]\.?m\b)|:00)?"
    rf"|\b(?P<words>(?:{_WORD})(?:(?:[ -]|(?<=hundred) and |(?<=thousand) and )(?:{_WORD})\b){{0,8}})\b",
    re.IGNORECASE,
)
_HEDGE = re.compile(
    r"(?:\b(?:about|around|roughly|approximately|nearly|almost|over|under|than|some)|~) ?[$£€]?$", re.IGNORECASE
)
_YEAR_RANGE = re.compile(r"(\d\d)\d\d ?[-\u2013/]{1,2} ?$")
_ROUGHLY = 0.05


@dataclass(frozen=True)
class Number:
    start: int
    end: int
    readings: tuple[float, ...]
    """What it may mean: "5m" is five million, or five metres."""
    slack: float = 0
    """How far from the first reading the number that it rounds may lie."""
    idiom: bool = False
    """Whether it is a word that often counts nothing, as in "one of" and "first, boil it"."""


def numbers_in(text: str) -> Iterator[Number]:
    for found in _NUMBER.finditer(text):
        before = text[max(0, found.start() - 16) : found.start()]
        if words := found["words"]:
            idiom = words.lower() in ("one", "first", "second", "third")
            yield Number(*found.span(), (_read_words(words.lower()),), idiom=idiom)
        else:
            yield _read_digits(found, before)


def implied_numbers(text: str) -> set[float]:
    """The numbers that words such as "half" and "twice" give."""
    return {value for word in re.findall(r"[a-z]+", text.lower()) for value in _LOOSE.get(word, ())}


def _read_digits(found: re.Match[str], before: str) -> Number:
    digits = re.sub(r"[,\u00a0\u202f](?=\d{3}(?!\d))", "", found["digits"]).replace(",", ".")
    suffix = (found["scale"] or "").lower()
    scale = (_SCALES | _SHORT).get(suffix, 1)
    bare = float(digits)
    decimals = len(digits.partition(".")[2])
    value = round(bare * scale, 9 if scale == 1 else 3)
    readings = [value]
    if suffix in _SHORT:
        readings.append(bare)
    if "p" in (found["clock"] or "").lower():
        readings.insert(0, bare % 12 + 12)
    century = _YEAR_RANGE.search(before)
    if century and len(digits) == 2 and not decimals:  # As in "1994-98".
        readings.insert(0, float(century[1] + digits))
    slack = scale / 10**decimals / 2 if decimals or suffix in _SCALES or suffix in _SHORT else 0
    if _HEDGE.search(before) and not (scale == 1 and YEAR.fullmatch(found["digits"])):
        slack = max(slack, 0.5, value * _ROUGHLY)
    return Number(*found.span(), tuple(readings), slack)


def _read_words(words: str) -> float:
    total = group = 0.0
    for word in re.split("[ -]", words):
        if word not in _SCALES:
            group += _VALUES.get(word, 0)
        elif _SCALES[word] <= 100:
            group = (group or 1) * _SCALES[word]
        else:
            total += (group or 1) * _SCALES[word]
            group = 0
    return total + group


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


def dates_in(text: str) -> Iterator[Date]:
    """A month with neither day nor year is left to be read as a name."""
    for found in _DATE.finditer(text):
        if figures := found["iso"] or found["figures"]:
            a, b, c = map(int, re.findall(r"\d+", figures))
            readings = [(a, b, c)] if found["iso"] else [(c, b, a), (c, a, b)]
        else:
            year = int(found["year"] or 0)
            day = int(found["before"] or found["after"] or 0)
            readings = [(year, _STEMS.index(found["month"][:3].lower()) + 1, day)] if year or day else []
        if readings := [reading for reading in readings if 1 <= reading[1] <= len(MONTHS)]:
            yield Date(*found.span(), tuple(readings))
