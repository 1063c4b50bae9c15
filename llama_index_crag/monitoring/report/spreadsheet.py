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


def write_gaps(path: Path, topics: Iterable[Topic]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM to read UTF-8.
        writer = csv.writer(file)
        writer.writerow(("topic", "asked", "refused", "questions", "pages"))
        for topic in topics:
            questions, pages = " | ".join(topic.questions[:_EXAMPLES]), " ".join(topic.pages)
            writer.writerow((_inert(topic.name), topic.count, topic.refused, _inert(questions), _inert(pages)))


def _inert(text: str) -> str:
    return _FORMULA.sub(r"\1'", printable(text))
