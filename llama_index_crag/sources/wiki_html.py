"""The HTML of a wiki's page as text, with its numbers and formulas and without its furniture."""

import re
from typing import TYPE_CHECKING

from llama_index_crag.errors import SearchError
from llama_index_crag.text.formats import UnreadableError

if TYPE_CHECKING:
    from bs4 import Tag

_MAX_HTML = 2_000_000
"""Characters."""
_FURNITURE = frozenset(
    {"reference", "references", "reflist", "mw-editsection", "toc", "navbox", "sidebar", "hatnote", "noprint"}
    | {"metadata", "error", "redirectMsg"}
)
"""The classes and tags of what is no part of the article."""
_TABLES_AND_PICTURES = frozenset({"wikitable", "infobox", "figure", "thumb", "gallery"})
"""Not every `<table>`, since one may only set a number beside an equation."""
_TEX_STYLE = re.compile(r"\{\\(?:display|text)style (.*)\}")


def text_of_wiki_html(html: str, tables: bool) -> str:
    """The text without footnotes, navigation boxes or notices. A formula is given as its TeX between dollar signs."""
    from llama_index_crag.readers.html import markdown_of, parse_html  # Its libraries are slow to import.

    unwanted = _FURNITURE if tables else _FURNITURE | _TABLES_AND_PICTURES
    try:
        page = parse_html(html[:_MAX_HTML])
        is_after_formula = False
        for tag in page.find_all(True):
            classes = tag.get_attribute_list("class")
            if not unwanted.isdisjoint([tag.name, *classes]):
                tag["hidden"] = ""
            elif tag.name == "math":
                tex = tag.get("alttext") or (tag.annotation or tag).get_text(" ")
                _replace_by_formula(tag, str(tex))
                is_after_formula = True
            elif tag.name == "img" and "mwe-math-fallback" in " ".join(classes):
                _replace_by_formula(tag, "" if is_after_formula else str(tag.get("alt", "")))
                is_after_formula = False
            elif "mwe-math-mathml" in " ".join(classes):
                del tag["style"]  # The wiki hides a formula's markup, and shows a picture of it.
            if tag.name in ("span", "a"):  # A wiki spaces the digits of one number with spans, which are no cells.
                tag.name = "font"
        return markdown_of(page)
    except UnreadableError as error:
        raise SearchError(f"A page of the wiki cannot be read: {error}.") from None


def _replace_by_formula(tag: "Tag", tex: str) -> None:
    tex = " ".join(tex.split())
    styled = _TEX_STYLE.fullmatch(tex)
    formula = styled[1].strip() if styled else tex
    tag.name = "font"
    tag.string = f"${formula}$" if tex else ""
