"""The first visible sheet of an xlsx workbook that has a header."""

import io
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import chain, islice
from typing import Any

from llama_index_crag.corpus.decoding import tidy
from llama_index_crag.extras import require
from llama_index_crag.tuning.readers.rows import CaseError, Row
from llama_index_crag.tuning.readers.table import HEADER_ROWS, is_header, no_header, table_rows


def workbook_rows(name: str, data: bytes) -> Iterator[Row]:
    openpyxl = require("openpyxl", "cli")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it drops
            with closing(openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as book:
                for sheet in book.worksheets:
                    lines = _lines(name, sheet)
                    top = list(islice(lines, HEADER_ROWS))
                    if sheet.sheet_state == "visible" and any(is_header(cells) for _, cells in top):
                        return iter(list(table_rows(chain(top, lines))))
    except CaseError:
        raise
    except Exception as error:
        raise CaseError(f"{name} is not a readable xlsx workbook ({error}). Save it as xlsx or CSV.") from error
    raise no_header(name)


def _lines(name: str, sheet: Any) -> Iterator[tuple[str, list[str]]]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
    width = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [*map(_text, values)]
        # A note beside the table cannot be a split cell, as it could in CSV.
        width = len(cells) if is_header(cells) else width
        yield f"{name}, sheet {sheet.title}, row {number}", cells[: width or None]


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return "" if value is None else tidy(str(value).replace("_x000D_", ""))
