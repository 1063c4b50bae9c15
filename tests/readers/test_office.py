"""LibreOffice saved the sample document and workbook, and python-pptx the slides."""

from datetime import date, datetime, time
from io import BytesIO
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
from openpyxl import Workbook
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont

from llama_index_crag.readers.by_extension import READERS
from llama_index_crag.readers.office import read_slides, read_word, read_workbook
from llama_index_crag.text.formats import UnreadableError

SAMPLES = Path(__file__).with_name("samples")
NAMES = ["handbook.docx", "prices.xlsx", "roadmap.pptx"]


def sample(name, *edits):
    """The file's bytes. Each edit names a part, and gives old and new text for it."""
    with ZipFile(SAMPLES / name) as source, ZipFile(saved := BytesIO(), "w", ZIP_DEFLATED) as copy:
        parts = {part: source.read(part) for part in source.namelist()}
        for part, old, new in edits:
            assert old.encode() in parts[part]
            parts[part] = parts[part].replace(old.encode(), new.encode(), 1)
        for part, data in parts.items():
            copy.writestr(part, data)
    return saved.getvalue()


def workbook(*rows, edit=lambda sheet: None):
    book = Workbook()
    book.active.title = "Q1"
    for row in rows:
        book.active.append(row)
    edit(book.active)
    book.save(saved := BytesIO())
    return read_workbook(saved.getvalue())


def test_a_document_reads_as_word_shows_it():
    """The file also holds a tracked deletion of "15", and the hidden text "or 99 for directors"."""
    content = read_word(sample("handbook.docx"))
    assert content.title == "Staff handbook"
    assert content.pages[0].split("\n\n") == [
        "# Staff handbook",
        "## Article 1 Leave",
        "Staff get 25 days of leave.",
        "Sick leave is 10 [note 1] days.",
        "[note 1] A note is needed after 3 days.",
        "The limit is 10^5 cells. Take 1 1/2 tablets. Lunch was ~~£50~~ £40.",
        "## Article 2 Notice",
        "7. Resigning\n  7.1 Give notice\n    (a) in writing\n    (b) by post\n  7.2 Return the laptop",
        "An aside.",
        "8. Retiring",
        "- Keys",
        "| Grade | Years | Weeks |\n| --- | --- | --- |\n| Junior | 1 | 04 |\n| Junior | 5 | 08 |",
        "Ask us.",
        "Call extension 0123.",
    ]


def test_a_style_can_hide_or_raise_text():
    style = '<w:style w:type="character" w:styleId="{}">{}</w:style>'
    styles = style.format("Up", '<w:rPr><w:vertAlign w:val="superscript"/></w:rPr>')
    styles += style.format("Gone", "<w:rPr><w:vanish/></w:rPr>") + style.format("Draft", '<w:basedOn w:val="Gone"/>')
    run = '<w:r><w:rPr><w:rStyle w:val="{}"/></w:rPr><w:t>{}</w:t></w:r>'.format
    runs = run("None", "10") + run("Up", "1") + run("Up", "2") + run("Draft", "999")
    data = sample(
        "handbook.docx",
        ("word/styles.xml", "</w:styles>", styles + "</w:styles>"),
        ("word/document.xml", "<w:body>", f"<w:body><w:p>{runs}</w:p>"),
    )
    assert read_word(data).pages[0].startswith("10^12\n\n")


def test_slides_keep_their_numbers_when_one_is_hidden():
    content = read_slides(sample("roadmap.pptx"))
    assert content.places == ({"slide": 1}, {"slide": 2}, {"slide": 3})
    assert content.pages == (
        "## Roadmap\n\n- We serve 10^6 users.\n\n3. Hire\n4. Launch\n\nThe launch is on 9 May.",
        "",
        "## Budget\n\n| Team | Quarter | Spend |\n| --- | --- | --- |\n| Sales | Q1 | $1,200 |\n| Sales | Q2 | $0.50 |"
        "\n\n| | Share |\n| --- | --- |\n| East | 35% |\n| West | 65% |\n\nCost centre 0451",
    )


def test_a_workbook_reads_as_excel_shows_it():
    """The sum and the total are formulas. The file also holds a hidden row and a hidden sheet."""
    content = read_workbook(sample("prices.xlsx"))
    assert content.places == ({"sheet": "Prices"}, {"sheet": "Depots"})
    assert content.pages[1] == "## Depots\n\n| Depot | Vans |\n| --- | --- |\n| Leeds | 14 |"
    assert content.pages[0].split("\n") == [
        *("## Prices", "", "Price list 2025", "", "| Group | Item | Value |", "| --- | --- | --- |"),
        "| North | Zip | 02134 |",
        "| North | Code | 007 |",
        "| | Rate | 7.5% |",
        "| | Price | $1,234.50 |",
        "| | Euro | -19.90 € |",
        "| | Day | 2025-03-04 |",
        "| | Card | 123456789012345 |",
        "| | Sum | 0.3 |",
        "| | Region | NA |",
        "| | Shift | 37:30:00 |",
        "| | Dose | 1 1/2 |",
        "| | Total | 2,469.00 |",
    ]


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (4006381333931, "General", "4006381333931"),
        ("12345678901234567890", "@", "12345678901234567890"),
        (0.07, "0%", "7%"),
        (-1234.5, "#,##0.00;(#,##0.00)", "(1,234.50)"),
        (-1234.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$(1,234.50)"),
        (2_500_000, '0.0,,"M"', "2.5M"),
        (5551234567, "(000) 000-0000", "(555) 123-4567"),
        (date(2025, 3, 4), "mm-dd-yy", "2025-03-04"),
        (datetime(2025, 3, 4, 9, 30), "m/d/yy h:mm", "2025-03-04 09:30:00"),
        (time(9, 30), "h:mm", "09:30:00"),
        ("=1+1", "General", "(not calculated)"),
        (CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "5")), "General", "10^5"),
    ],
    ids=str,
)
def test_a_cell_keeps_its_value(value, code, shown):
    content = workbook(["Item", "Value"], ["a", value], edit=lambda sheet: setattr(sheet["B2"], "number_format", code))
    assert content.pages == (f"## Q1\n\n| Item | Value |\n| --- | --- |\n| a | {shown} |",)


@pytest.mark.parametrize("how", ["filter", "group"])
def test_rows_that_a_filter_or_a_group_hides_are_read(how):
    def hide(sheet):
        if how == "filter":
            sheet.auto_filter.ref = "A1:B3"
            sheet.auto_filter.add_filter_column(0, ["York"])
        sheet.row_dimensions.group(2, outline_level=int(how == "group"), hidden=True)

    assert "| Leeds | 14 |" in workbook(["Depot", "Vans"], ["Leeds", 14], ["York", 9], edit=hide).pages[0]


def test_the_only_sheet_with_text_is_named_rightly():
    content = workbook(["Depot", "Vans"], edit=lambda sheet: sheet.parent.create_sheet("Empty", 0))
    assert content.places == ({"sheet": "Q1"},)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda name: sample(name)[:3000], "damaged"),
        (lambda name: b"<html>Sign in</html>", "damaged"),
        (lambda name: sample(NAMES[NAMES.index(name) - 1]), "not what its extension says"),
        (lambda name: b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(999), "encrypted"),
        (lambda name: sample(name, ("_rels/.rels", "</Rel", " " * 50_000_001 + "</Rel")), "over the limit of 50 MB"),
        (lambda name: sample(name, ("_rels/.rels", "</Rel", "<a/>" * 2_000_001 + "</Rel")), "2,000,000 XML elements"),
    ],
    ids=["cut short", "no archive", "another kind", "encrypted", "zip bomb", "too many elements"],
)
def test_an_unreadable_file_gives_its_reason(name, spoil, reason):
    with pytest.raises(UnreadableError, match=reason):
        READERS[Path(name).suffix](spoil(name))


def test_a_sheet_that_reaches_the_far_corner_is_refused_unless_that_is_only_formatted():
    rows = (["Depot", "Vans"], ["Leeds", 14])
    with pytest.raises(UnreadableError, match="over the limit"):
        workbook(*rows, edit=lambda sheet: sheet.cell(1_048_576, 16_384, "x"))
    content = workbook(*rows, edit=lambda sheet: setattr(sheet.cell(1_048_576, 16_384), "number_format", "0%"))
    assert content.pages[0].endswith("| Leeds | 14 |")


@pytest.mark.parametrize(
    ("run", "text"),
    [
        ("<w:noBreakHyphen/><w:t>30</w:t>", "25-30"),
        ('<w:sym w:font="Symbol" w:char="F0B1"/><w:t>2</w:t>', "25±2"),
        ('<w:sym w:font="Symbol" w:char="F06D"/><w:t>g</w:t>', "25μg"),
        ('<w:sym w:font="Wingdings 2" w:char="00A3"/>', "25☐"),
        ('<w:sym w:font="Webdings" w:char="F034"/><w:t>2</w:t>', "25\ufffd2"),
        ('<w:rPr><w:rFonts w:ascii="Symbol"/></w:rPr><w:t>m\uf0b3</w:t>', "25μ≥"),
        ('<w:rPr><w:position w:val="8"/></w:rPr><w:t>3</w:t>', "25^3"),
        ('<w:rPr><w:position w:val="1"/></w:rPr><w:t>3</w:t>', "253"),
    ],
)
def test_no_sign_beside_a_number_is_lost_in_a_document(run, text):
    edit = ("word/document.xml", "<w:t>25</w:t></w:r>", f"<w:t>25</w:t></w:r><w:r>{run}</w:r>")
    assert f"Staff get {text} days" in read_word(sample("handbook.docx", edit)).pages[0]


def test_no_sign_beside_a_number_is_lost_on_a_slide():
    run = '<a:rPr><a:sym typeface="Symbol"/></a:rPr><a:t>5 \uf06dg at \uf02d18</a:t>'
    slides = read_slides(sample("roadmap.pptx", ("ppt/slides/slide3.xml", "<a:t>Budget</a:t>", run)))
    assert slides.pages[2].startswith("## 5 μg at -18")


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("#,##0.00;[Red]#,##0.00", "-5.00"),
        ('"$"#,##0_);[Red]"$"#,##0', "-$5"),
        ("0;[Red]-0", "-5"),
        ("0_);[Red](0)", "(5)"),
    ],
)
def test_a_loss_that_only_its_colour_shows_stays_negative(code, shown):
    content = workbook(
        ["Depot", "Profit"], ["Leeds", -5], edit=lambda sheet: setattr(sheet["B2"], "number_format", code)
    )
    assert content.pages[0].endswith(f"| Leeds | {shown} |")


def test_both_header_rows_of_a_pivot_table_from_pandas_are_the_header():
    rows = [None, "Sales", None], ["Year", 2024, 2025], ["North", 4, 5]
    text = workbook(*rows, edit=lambda sheet: sheet.merge_cells("B1:C1")).pages[0]
    assert text.endswith("| Year | Sales 2024 | Sales 2025 |\n| --- | --- | --- |\n| North | 4 | 5 |")
