from datetime import UTC, date, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_index_crag.text.dates import read_date

DAYS = [
    *(date(2024, 3, 3), "2024-03-03", " 2024/3/3\n", "2024.03.03", "20240303", 20240303, np.int64(20240303)),
    *("March 3rd, 2024", "3 Mar 2024", "03-MAR-24", "Sunday, the 3rd of March 2024", "Mar. 3, 2024", "2024 Mar 3"),
    *("03.03.2024", "3/3/24", "2024年3月3日", "D:20240303", 45354, 45354.0, "45354"),
    *("2024:03:03", "2024_03_03", "March 3,2024", "[2024-03-03]", "2024-W09-7", "D:20240303+01'00'"),
]
MOMENTS = [
    *(datetime(2024, 3, 3, 12), datetime(2024, 3, 3, 12, tzinfo=UTC), "2024-03-03T12:00:00", "2024-03-03 12:00"),
    *("2024-03-03T12:00:00.000Z", "2024-03-03T17:30:00+05:30", "20240303T120000Z", "2024-03-03 12:00:00 UTC"),
    *("Sun, 03 Mar 2024 12:00:00 GMT", "Sun, 3 Mar 2024 07:00:00 -0500", "Sun, 03 Mar 2024 04:00:00 PST"),
    *("Sun Mar  3 12:00:00 2024", "Sun Mar 03 2024 13:00:00 GMT+0100 (Central European Standard Time)"),
    *("March 3, 2024 at 12:00 PM", "3/3/2024 7:00 a.m. EST", "D:20240303130000+01'00'", "D:20240303120000Z00'00'"),
    *(1709467200, 1709467200.0, "1709467200", 1709467200000, "1709467200000", 1709467200 * 10**9),
    *("20240303120000", 45354.5, "2024:03:03 12:00:00", "2024-03-03 13:00 CET+01:00", "2024-03-03 12:00:00,000"),
]


@pytest.mark.parametrize("day_first", [None, True, False])
def test_every_spelling_of_a_day(day_first):
    end = datetime(2024, 3, 3, 23, 59, 59, 999999, UTC)
    for value in DAYS:
        dated = read_date(value, day_first)
        assert dated and (dated.earliest, dated.latest, dated.shown) == (end, end, "2024-03-03"), value


@pytest.mark.parametrize("value", MOMENTS, ids=repr)
def test_every_spelling_of_a_moment(value):
    assert read_date(value).earliest == datetime(2024, 3, 3, 12, tzinfo=UTC)


@pytest.mark.parametrize("value", ["2024-02", "Feb 2024", "02/2024", 202402, "2024.02", "02.2024", "2024年2月"])
def test_a_month_is_a_period(value):
    dated = read_date(value)
    assert (dated.earliest.day, dated.latest.day, dated.shown) == (1, 29, "2024-02")


@pytest.mark.parametrize("value", [2024, "2024", 2024.0, "2024.0"])
def test_a_year_is_a_period(value):
    dated = read_date(value)
    assert (dated.earliest.month, dated.latest.month, dated.shown) == (1, 12, "2024")


@pytest.mark.parametrize("value", ["01/02/2024", "01.02.2024", "1-2-24", "01/02/2024 10:00"])
def test_day_and_month_are_never_guessed(value):
    assert read_date(value).ambiguous
    assert read_date(value).shown == "2024-01-02 or 2024-02-01"
    assert (read_date(value, True).shown, read_date(value, False).shown) == ("2024-02-01", "2024-01-02")


@pytest.mark.parametrize("day_first", [None, True, False])
def test_day_first_changes_no_date_with_one_reading(day_first):
    shown = [read_date(value, day_first).shown for value in ("25/03/2024", "03/25/2024", "2024/03/04")]
    assert shown == ["2024-03-25", "2024-03-25", "2024-03-04"]


def test_what_is_no_date():
    words = ["", "soon", "March", "March 3", "12:30", "2024-13-01", "31/02/2024", "v1.2.3", "1" * 10**6, "0000-00-00"]
    words += ["99", "1.2.3", "March 99", "2024-03-03 12:00 +2500"]
    others = [None, True, 0, -1, 7, 20241345, float("nan"), float("inf"), 10**400, [2024], {}]
    assert [value for value in words + others if read_date(value)] == []


@given(st.text() | st.text("0123456789 :-/.+TZdmar") | st.floats() | st.integers() | st.datetimes())
def test_nothing_raises(value):
    dated = read_date(value)
    assert dated is None or dated.earliest <= dated.latest
