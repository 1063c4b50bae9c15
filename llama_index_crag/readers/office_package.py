"""Preparing a Word, PowerPoint or Excel file for anydoc, which converts it.

Such a file is a zip archive of XML parts. anydoc reads hidden text, and writes a raised 5 after 10 as 105, so the parts
are edited first. The edited copy lives only in memory.
"""

import re
from collections.abc import Iterator
from io import BytesIO
from typing import Any
from zipfile import ZipFile

from lxml import etree
from openpyxl.styles.numbers import is_date_format
from openpyxl.utils.datetime import from_excel

from llama_index_crag.readers.content import MAX_BYTES
from llama_index_crag.readers.signs import as_drawn, lowered, raised
from llama_index_crag.text.formats import UnreadableError

END_OF_SLIDE = "\ufdd4"
"""The text of a box that is added to each slide, since anydoc does not say where a slide ends."""
NOT_CALCULATED = "(not calculated)"
_MAX_PARTS = 20_000
_MAX_ELEMENTS = 2_000_000
_UNUSED = re.compile(r"pivotCache|calcChain|externalLinks/|customXml/")
_OFF = ("0", "false", "off")
_ON = ("1", "true")
_COLOUR = re.compile(r"\[(?:red|blue|green|magenta|cyan|yellow|color ?\d+)\]", re.IGNORECASE)
_PADDING = re.compile(r"_.")
_Element = Any


class Package:
    """The XML parts of a file, by name. Pictures and other embedded files are never unpacked."""

    def __init__(self, data: bytes) -> None:
        parser = etree.XMLParser(resolve_entities=False, no_network=True)
        with ZipFile(BytesIO(data)) as archive:
            entries = [each for each in archive.infolist() if each.filename.endswith((".xml", ".rels"))]
            entries = [each for each in entries if each.file_size and not _UNUSED.search(each.filename)]
            if len(entries) > _MAX_PARTS or sum(each.file_size for each in entries) > MAX_BYTES:
                raise UnreadableError(f"its text unpacks to over the limit of {MAX_BYTES // 10**6} MB (split it)")
            # An entry may be larger than it declares.
            unpacked = {each.filename: archive.open(each).read(each.file_size) for each in entries}
        if sum(xml.count(b"<") - xml.count(b"</") for xml in unpacked.values()) > _MAX_ELEMENTS:
            raise UnreadableError(f"it is over the limit of {_MAX_ELEMENTS:,} XML elements (split it)")
        self.parts: dict[str, _Element] = {name: etree.fromstring(xml, parser) for name, xml in unpacked.items()}

    def roots(self, *names: str) -> Iterator[_Element]:
        """The parts whose outermost element has one of these names."""
        return (root for root in self.parts.values() if etree.QName(root).localname in names)

    def sheet_names(self) -> list[str]:
        sheets = (sheet for book in self.roots("workbook") for sheet in book.iterfind("{*}sheets/{*}sheet"))
        return [sheet.get("name", "") for sheet in sheets if sheet.get("state", "visible") == "visible"]

    def slides(self) -> list[_Element]:
        """The slides in the order of the presentation."""
        links = self.parts["ppt/_rels/presentation.xml.rels"]
        targets = {link.get("Id"): "ppt/" + link.get("Target").removeprefix("/ppt/") for link in links}
        entries = self.parts["ppt/presentation.xml"].iterfind("{*}sldIdLst/{*}sldId")
        return [self.parts[targets[entry.get(f"{{{entry.nsmap['r']}}}id")]] for entry in entries]

    def edited(self) -> bytes:
        """The file with hidden text removed, and with marks for what anydoc would lose."""
        _edit_word_runs(self)
        _edit_drawings(self)
        _edit_charts(self)
        _edit_sheets(self)
        _edit_number_formats(self)
        saved = BytesIO()
        with ZipFile(saved, "w") as archive:
            for name, root in self.parts.items():
                archive.writestr(name, etree.tostring(root, encoding="utf-8"))
        return saved.getvalue()


def end_slide(slide: _Element) -> None:
    """Add a last text box to a slide, which holds `END_OF_SLIDE`."""
    shapes = slide.find("{*}cSld/{*}spTree")
    own = etree.QName(slide).namespace
    drawing = own.replace("presentationml", "drawingml")
    box = f"<sp xmlns='{own}'><txBody><p xmlns='{drawing}'><r><t>{END_OF_SLIDE}</t></r></p></txBody></sp>"
    shapes.append(etree.fromstring(box))


def _value(element: _Element, default: str = "") -> str:
    """The `val` attribute, which has a namespace in Word and none in Excel."""
    return next((str(value) for name, value in element.attrib.items() if name.endswith("val")), default)


def _mark(run: _Element, position: str) -> None:
    if mark := {"superscript": raised, "subscript": lowered}.get(position):
        for text in run.iterfind("{*}t"):
            text.text = mark(text.text or "")


def _edit_word_runs(package: Package) -> None:
    styles = {
        style.get(f"{{{etree.QName(style).namespace}}}styleId"): style
        for root in package.roots("styles")
        for style in root.iterfind("{*}style")
    }
    inherited = {name: _format_of_style(name, styles) for name in styles}
    for root in package.roots("document", "footnotes", "endnotes"):
        for run in list(root.iter(f"{{{etree.QName(root).namespace}}}r")):
            paragraph = next(run.iterancestors("{*}p"), run)
            named = (paragraph.find("{*}pPr/{*}pStyle"), run.find("{*}rPr/{*}rStyle"))
            layers = [*(inherited.get(_value(each), {}) for each in named if each is not None), _own_format(run)]
            effective = {name: value for layer in layers for name, value in layer.items()}
            if effective.get("vanish", "off") not in _OFF:
                del run[:]
            _write_signs(run, effective.get("rFonts", ""))
            _mark(run, effective.get("vertAlign", "superscript" if _is_lifted(run) else ""))


def _write_signs(run: _Element, font: str) -> None:
    """anydoc drops a hyphen that does not break, and a sign from a font of symbols, so 1-5 and 1±5 would read 15."""
    for child in run.iterchildren("{*}t", "{*}noBreakHyphen", "{*}sym"):
        name = etree.QName(child)
        if name.localname == "sym":
            code, own_font = (child.get(f"{{{name.namespace}}}{each}", "") for each in ("char", "font"))
            child.text = as_drawn(chr(int(code or "FFFD", 16)), own_font)
        else:
            child.text = as_drawn(child.text or "", font) if name.localname == "t" else "-"
        child.tag = f"{{{name.namespace}}}t"


def _is_lifted(run: _Element) -> bool:
    """A document that was converted from PDF raises a power or a footnote mark by a number of half points."""
    position = run.find("{*}rPr/{*}position")
    height = "" if position is None else _value(position)
    return height.isdecimal() and int(height) >= 5 and len(run.findtext("{*}t", "").strip()) <= 3


def _format_of_style(name: str, styles: dict[str, _Element]) -> dict[str, str]:
    found: dict[str, str] = {}
    for _ in range(20):  # Styles can be based on each other in a circle.
        if name not in styles:
            break
        found = _own_format(styles[name]) | found
        base = styles[name].find("{*}basedOn")
        name = "" if base is None else _value(base)
    return found


def _own_format(element: _Element) -> dict[str, str]:
    properties = element.find("{*}rPr")
    settings = () if properties is None else properties.iterchildren("{*}vanish", "{*}vertAlign")
    found = {etree.QName(setting).localname: _value(setting, "on") for setting in settings}
    fonts = element.find("{*}rPr/{*}rFonts")
    if fonts is not None and (font := fonts.get(f"{{{etree.QName(fonts).namespace}}}ascii")):
        found["rFonts"] = font
    return found


def _edit_drawings(package: Package) -> None:
    for root in package.roots("sld", "notes"):
        for hidden in [each for each in root.iter("{*}cNvPr") if each.get("hidden") in _ON]:
            del hidden.getparent().getparent()[:]
        for properties in root.iter("{*}rPr"):
            fonts = {etree.QName(each).localname: each.get("typeface", "") for each in properties.iterchildren("{*}*")}
            for text in properties.itersiblings("{*}t"):
                text.text = as_drawn(text.text or "", fonts.get("latin", ""), fonts.get("sym", ""))
            if height := float(properties.get("baseline", "0").rstrip("%")):
                _mark(properties.getparent(), "superscript" if height > 0 else "subscript")


def _edit_charts(package: Package) -> None:
    """A chart stores 35% as 0.35, and a date as a count of days."""
    for root in package.roots("chartSpace"):
        for cache in root.iter("{*}numCache"):
            code = cache.findtext("{*}formatCode") or ""
            for value in cache.iterfind("{*}pt/{*}v"):
                if not re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", value.text or ""):
                    continue
                number = float(value.text)
                if is_date_format(code):
                    value.text = str(from_excel(number)).removesuffix(" 00:00:00")
                else:
                    value.text = f"{number * 100:.15g}%" if re.search("[0#] ?%", code) else f"{number:.15g}"


def _edit_sheets(package: Package) -> None:
    for root in package.roots("sst", "worksheet"):
        for setting in root.iter("{*}vertAlign"):
            _mark(setting.getparent().getparent(), _value(setting))
    has_filtered_table = any(table.find(".//{*}filterColumn") is not None for table in package.roots("table"))
    for sheet in package.roots("worksheet"):
        is_filtered = sheet.find("{*}autoFilter/{*}filterColumn") is not None
        is_filtered |= has_filtered_table and sheet.find("{*}tableParts") is not None
        for line in sheet.iter("{*}row", "{*}col"):
            # What a filter or a folded group hides is still part of the data.
            if (is_filtered and line.tag.endswith("row")) or line.get("outlineLevel", "0") != "0":
                line.attrib.pop("hidden", None)
        for formula in list(sheet.iterfind("{*}sheetData/{*}row/{*}c/{*}f")):
            cell = formula.getparent()
            if cell.get("t") != "str" and not cell.findtext("{*}v"):
                del cell[:]
                cell.set("t", "str")
                etree.SubElement(cell, formula.tag[:-1] + "v").text = NOT_CALCULATED


def _edit_number_formats(package: Package) -> None:
    """One of Excel's standard formats shows a negative number only by its colour, so it gets its minus sign back."""
    for root in package.roots("styleSheet"):
        for number_format in root.iter("{*}numFmt"):
            sections = number_format.get("formatCode", "").split(";")
            colour = _COLOUR.match(sections[1]) if len(sections) > 1 else None
            if colour and not re.search(r"\[[<>=]", sections[0]):
                positive, negative = (_PADDING.sub("", _COLOUR.sub("", each)).strip("\\ ") for each in sections[:2])
                if positive == negative:
                    sections[1] = f"{colour[0]}-{sections[1][colour.end() :]}"
                    number_format.set("formatCode", ";".join(sections))
