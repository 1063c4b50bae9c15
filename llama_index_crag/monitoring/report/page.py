"""One HTML file that needs nothing else, and may load nothing else."""

import base64
import hashlib
import os
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path

from llama_index_crag.monitoring.report.charts import line_chart, share_chart
from llama_index_crag.monitoring.report.markup import anchor, escape
from llama_index_crag.monitoring.report.sections import Cell, Figures, LineChart, Link, Section, ShareChart, Table, Text

__all__ = [
    "Figures",
    "LineChart",
    "Link",
    "Section",
    "ShareChart",
    "Table",
    "Text",
    "check_page",
    "write_page",
    "write_views",
]

SUFFIXES = (".html", ".htm")
_OPENING = (
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; """
)
_FILTER = (
    "document.querySelector('select').onchange = event => document.querySelectorAll('main')"
    ".forEach((view, place) => view.hidden = place != event.target.selectedIndex)"
)


def check_page(path: Path) -> None:
    """Raise unless a page may be written here. Only an empty file or an earlier page is replaced."""
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"A page's name ends in .html or .htm; got {path}.")
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file.")
    if path.is_file():
        with path.open(encoding="utf-8", errors="replace") as file:
            if file.read(len(_OPENING)) not in ("", _OPENING):
                raise ValueError(f"Writing {path} would overwrite a file that crag did not write. Choose another name.")


def write_page(path: str | os.PathLike[str], title: str, sections: Iterable[Section]) -> None:
    """Write `sections` from top to bottom. Charts need the `cli` extra."""
    write_views(path, title, "", [("", sections)])


def write_views(
    path: str | os.PathLike[str], title: str, label: str, views: Sequence[tuple[str, Iterable[Section]]]
) -> None:
    """Write a page that shows one of the named `views` at a time, chosen from a list called `label`."""
    chooser = script = ""
    if len(views) > 1:
        options = "".join(f"<option>{escape(name)}</option>" for name, _ in views)
        chooser = f'<label>{escape(label)}<select autocomplete="off">{options}</select></label>'
        script = f"<script>{_FILTER}</script>"
    body = "\n".join(
        f"<main{' hidden' if place else ''}>{''.join(map(_section, sections))}</main>"
        for place, (_, sections) in enumerate(views)
    )
    digest = base64.b64encode(hashlib.sha256(_FILTER.encode()).digest()).decode()
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(
        f"{_OPENING}script-src 'sha256-{digest}'; base-uri 'none'\">"
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{style}</style></head>\n"
        f"<body><header><h1>{escape(title)}</h1>{chooser}</header>\n{body}\n{script}</body></html>\n",
        encoding="utf-8",
    )


def _section(section: Section) -> str:
    match section:
        case Text():
            body = ('<p class="warning">' if section.warning else "<p>") + f"{escape(section.text)}</p>"
        case Figures():
            cards = (f"<dt>{escape(name)}</dt><dd>{escape(value)}</dd>" for name, value in section.figures.items())
            body = f'<dl class="figures">{"".join(map(_card, cards))}</dl>'
        case Table():
            body = _card(_table(section))
        case LineChart():
            body = _card(line_chart(section))
        case ShareChart():
            body = _card(share_chart(section))
    return (f"<h2>{escape(section.heading)}</h2>" if section.heading else "") + body + "\n"


def _card(content: str) -> str:
    return f'<div class="card">{content}</div>'


def _table(table: Table) -> str:
    numeric = {place for row in table.rows for place, cell in enumerate(row) if isinstance(cell, int | float)}

    def line(tag: str, cells: Sequence[Cell]) -> str:
        starts = (f'<{tag} class="number">' if place in numeric else f"<{tag}>" for place in range(len(cells)))
        return f"<tr>{''.join(f'{start}{_cell(cell)}</{tag}>' for start, cell in zip(starts, cells, strict=True))}</tr>"

    rows = "".join(line("td", row) for row in table.rows)
    return f"<table><thead>{line('th', table.columns)}</thead><tbody>{rows}</tbody></table>"


def _cell(cell: Cell) -> str:
    match cell:
        case None:
            return ""
        case Link():
            return anchor(cell)
        case bool():
            return "yes" if cell else "no"
        case int():
            return f"{cell:,}"
        case float():
            return f"{cell:,.3f}".rstrip("0").rstrip(".")
        case list() | tuple():
            return "<br>".join(map(_cell, cell))
    return escape(str(cell))
