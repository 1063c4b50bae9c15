"""Reading a date from a node's metadata, where it may be an object, a number or text."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from numbers import Real
from textwrap import wrap

from dateutil import parser

_MAX_LENGTH = 100
_ZONES = {"EDT": -4, "EST": -5, "CDT": -5, "CST": -6, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8, "CET": 1, "CEST": 2}
_EXCEL_START = datetime(1899, 12, 30, tzinfo=UTC)
_PDF = re.compile(r"(?:D:|(?=\d{14}[Z+-]))(?P<digits>\d{4,14})(?:Z[0']*)?(?P<offset>[+-][\d':]{2,6})?")
_YEAR_FIRST = re.compile(r"^(\d{4}) ?[.:年] ?(\d\d?)(?: ?[.:月] ?(\d\d?))?")
"""Dates that dateutil reads only with hyphens: "2024年3月3日", "2024.03" and EXIF's "2024:03:03"."""
_NOISE = re.compile(
    r"(?<=.)[(\[].*[)\]]$|[年月日_\"()\[\]]|\b(?:THE|TUES|THURS?)\b|(?<!:\d\d),|(?:(?<=^\d)|(?<=^\d\d))\.(?=\d{4}$)"
    r"|(?<=:\d\d) ?[A-Z]{3,4}(?=[+-])"  # For dateutil, JavaScript's "GMT+0100" is an hour behind.
)
"""What dateutil rejects or misreads: a closing remark, brackets, a comma, the stop in "03.2024"."""


@dataclass(frozen=True)
class Dated:
    """What a value may mean. `earliest` and `latest` differ for a bare year or month, and for an `ambiguous` date.

    A day without a time counts from its end, so that a date of today has no age. Without a zone, UTC is assumed.
    """

    earliest: datetime
    latest: datetime
    shown: str
    ambiguous: bool = False


def read_date(value: object, day_first: bool | None = None) -> Dated | None:
    """None if `value` is no date. `day_first` settles 01/02/2024; without it both readings are kept."""
    with suppress(ValueError, ArithmeticError, OSError):
        if isinstance(value, datetime):
            return _moment(value)
        if isinstance(value, date):
            return _period(value, value, value.isoformat())
        if isinstance(value, Real) and not isinstance(value, bool):
            return _read_number(float(value))
        if isinstance(value, str) and len(value.strip()) <= _MAX_LENGTH:
            return _read_text(" ".join(value.upper().split()), day_first)
    return None


def _read_number(number: float) -> Dated | None:
    digits = str(int(number))
    if number.is_integer() and len(digits) in (4, 6, 8, 12, 14) and "1500" <= digits[:4] <= "2199":
        with suppress(ValueError):
            return _parse(_punctuate(digits))
    if 10_000 <= number < 80_000:  # Excel's days, from 1927 to 2119.
        moment = _EXCEL_START + timedelta(days=number)
        return read_date(moment.date() if number.is_integer() else moment)
    for per_second in (1, 1e3, 1e6, 1e9):
        if 1e8 <= number / per_second < 1e10:  # From 1973 to 2286.
            return _moment(datetime.fromtimestamp(number / per_second, UTC))
    return None


def _read_text(text: str, day_first: bool | None) -> Dated | None:
    if re.fullmatch(r"\d{4}(?:\.0)?|\d{5,}(?:\.\d+)?(?:E\+?\d+)?", text):
        return _read_number(float(text))
    if pdf := _PDF.fullmatch(text):
        offset = pdf["offset"] if pdf["offset"] and len(pdf["digits"]) > 8 else ""  # Only a time has a zone.
        return _parse(_punctuate(pdf["digits"]) + offset.replace("'", ""))
    with suppress(ValueError):  # dateutil does not read a week date, such as 2024-W09-7.
        return read_date(date.fromisoformat(text))
    text = _YEAR_FIRST.sub(lambda found: "-".join(filter(None, found.groups())), text)
    text = _NOISE.sub(" ", text).replace("A.M", "AM").replace("P.M", "PM")
    if re.match(r"\D*\d{4}", text):  # After a year comes the month.
        day_first = False
    orders = [False, True] if day_first is None else [day_first]
    first, *others = sorted({_parse(text, order) for order in orders}, key=lambda dated: dated.earliest)
    if not others:
        return first
    return Dated(first.earliest, others[0].latest, f"{first.shown} or {others[0].shown}", ambiguous=True)


def _parse(text: str, day_first: bool = False) -> Dated:
    """Parse with two sets of defaults. The parts in which the results differ are those that the text leaves out."""
    defaults = datetime(2000, 1, 1, 0), datetime(2004, 12, 31, 23)
    first, last = (parser.parse(text, default=d, dayfirst=day_first, tzinfos=_zone) for d in defaults)
    is_one_day = first.date() == last.date()
    if first.year != last.year or f"{first.year:04}"[2 if is_one_day else 0 :] not in text:
        raise ValueError("The text gives no year.")
    if first == last:
        return _moment(first)
    if is_one_day:
        return _period(first, last, first.date().isoformat())
    shape = "YYYY-MM" if first.month == last.month else "YYYY"
    return _period(first, last, first.isoformat()[: len(shape)])


def _zone(name: str | None, offset: int | None) -> timezone:
    return timezone(timedelta(hours=_ZONES.get(name or "", 0)) if offset is None else timedelta(seconds=offset))


def _punctuate(digits: str) -> str:
    """Turn YYYY and any number of MM, DD, hh, mm and ss into as much of "YYYY-MM-DD hh:mm:ss"."""
    return digits[:4] + "".join(mark + pair for mark, pair in zip("-- ::", wrap(digits[4:], 2), strict=False))


def _moment(moment: datetime) -> Dated:
    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return Dated(moment, moment, date(moment.year, moment.month, moment.day).isoformat())


def _period(first: date, last: date, shown: str) -> Dated:
    return Dated(datetime.combine(first, time.max, UTC), datetime.combine(last, time.max, UTC), shown)
