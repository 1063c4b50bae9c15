"""The gap list as CSV in which no cell is a formula."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from llama_index_crag.monitoring.report.markup import printable
from llama_index_crag.monitoring.report.topics import Topic

# After a semicolon too: spreadsheets in much of Europe start a new cell there, whatever the quotes.
_FORMULA = re.compile(r"""(^|;)(?=[\s"\u200b-\u200f\ufeff]*+[=+\-@＝＋－＠])""")
_EXAMPLES = 10
_COLUMNS = ("topic", "asked", "refused", "questions", "pages")


def check_gaps(path: Path) -> None:
    """Raise unless the list may be written here. Only an empty file or an earlier gap list is replaced."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Name a file.")
    if path.is_file() and path.stat().st_size:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            if file.readline(100).strip() != ",".join(_COLUMNS):
                raise ValueError(f"Writing {path} would overwrite a file that is no gap list. Choose another name.")


def write_gaps(path: Path, topics: Iterable[Topic]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM to read UTF-8.
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        for topic in topics:
            questions, pages = " | ".join(topic.questions[:_EXAMPLES]), " ".join(topic.pages)
            writer.writerow((_inert(topic.name), topic.count, topic.refused, _inert(questions), _inert(pages)))


def _inert(text: str) -> str:
    return _FORMULA.sub(r"\1'", printable(text))
