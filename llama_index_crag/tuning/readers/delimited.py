"""CSV and TSV, with whichever separator makes a header."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress

from llama_index_crag.tuning.readers.rows import CaseError, Row
from llama_index_crag.tuning.readers.table import HEADER_ROWS, is_header, no_header, table_rows

_DECLARED = re.compile(r'"?sep=([^\n"])', re.IGNORECASE)
_BLANK = re.compile(r"[\s,;]*")


def delimited_rows(name: str, text: str) -> Iterator[Row]:
    declared = _DECLARED.match(text)
    lines = io.StringIO(text).readlines()
    filled = [number for number, line in enumerate(lines) if not _BLANK.fullmatch(line)]
    for start in filled[:HEADER_ROWS]:
        for separator in (declared[1] if declared else "") + ",;\t|":
            with suppress(csv.Error):
                if is_header(next(csv.reader([lines[start]], delimiter=separator, skipinitialspace=True))):
                    return table_rows(_records(name, lines, start, separator))
    raise no_header(name)


def _records(name: str, lines: list[str], start: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    # Strict, because a quote that is never closed would otherwise swallow the rows after it.
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        place = f"{name}, line {start + reader.line_num + 1}"
        try:
            yield place, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise CaseError(
                f"{place}: the row cannot be read ({error}). A cell that starts with a quote must end with one, "
                "and any quote inside it is doubled."
            ) from error
