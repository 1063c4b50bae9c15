from pathlib import Path

import pytest

from llama_index_crag.monitoring.pages import LineChart, Table, Text, check_page, write_page
from llama_index_crag.monitoring.report import write_report
from tests.support.browser import opened
from tests.support.report_logs import record, write_log

MARKUP = "</script></option></style>\"'><img src=x onerror=document.title=1> &amp;"


@pytest.mark.slow
def test_every_text_of_every_section_stays_text(tmp_path):
    sections = [
        Text(MARKUP + "\ud800\x00", MARKUP),
        Table([MARKUP], [[MARKUP], [1234.5]], MARKUP),
        LineChart(MARKUP, "y", {MARKUP: [(0, 0), (1, 1)], "empty": []}),
    ]
    write_page(tmp_path / "page.html", MARKUP, sections)
    with opened(tmp_path / "page.html") as seen:
        assert seen.page.title() == MARKUP
        assert seen.page.locator("img, i, script").count() == 0
        assert seen.page.locator("td").all_text_contents() == [MARKUP, "1,234.5"]
        assert MARKUP in seen.page.locator("svg").text_content()
    assert seen.requests == seen.errors == []


@pytest.mark.slow
def test_the_report_works_offline_and_filters_by_tenant(tmp_path):
    stale = [{"document": f"Old {MARKUP}", "stale": "version 2, superseded by 3"}]
    records = [
        record(f"Parking {MARKUP}", tenant=MARKUP, url="javascript:void(0)", stages=[{"name": MARKUP, "seconds": 1}]),
        record("Do you sell gift cards?", tenant="north", url='https://shop.test/"><i>'),
        record("What is the price?", "ambiguous", tenant="north", stale=True, grades=stale, day=1),
    ]
    write_report(write_log(tmp_path, records), tmp_path / "page.html", by_words=True)
    with opened(tmp_path / "page.html") as seen:
        page, shown = seen.page, seen.page.locator("main:visible")
        assert f"Parking {MARKUP}" in shown.inner_text()
        assert shown.locator("svg").bounding_box()["height"] > 200
        assert page.locator("option").all_text_contents() == ["All tenants", MARKUP, "north"]
        page.select_option("select", "north")
        assert "Parking" not in shown.inner_text()
        assert f"Old {MARKUP}\t1\t1\tversion 2, superseded by 3" in shown.inner_text()
        assert {a.get_attribute("href") for a in page.locator("a").all()} == {'https://shop.test/"><i>'}
        assert page.locator("img, i").count() == 0
    assert seen.requests == seen.errors == []


def test_only_a_page_of_this_or_an_earlier_release_is_replaced(tmp_path):
    write_page(path := tmp_path / "page.html", "Ours", [])
    check_page(path)
    check_page(Path(__file__).parents[1] / "samples" / "page-1.html")
    path.write_text("<!doctype html>\n<title>Mine</title>")
    with pytest.raises(ValueError, match="did not write"):
        check_page(path)
