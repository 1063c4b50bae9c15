"""The rows under a table's header."""

import re
from collections.abc import Iterable, Iterator, Sequence

from llama_index_crag.tuning.readers.fields import key_of
from llama_index_crag.tuning.readers.rows import CaseError, Row

HEADER_ROWS = 50
"""The header is looked for in this many rows."""
_PASSAGE = re.compile(r"passages?_?\d{0,3}")


def is_header(cells: Sequence[str]) -> bool:
    return {"question", "answerable"} <= set(map(key_of, cells))


def no_header(name: str) -> CaseError:
    return CaseError(
        f"{name}: none of the first {HEADER_ROWS} rows is a header with the columns question and answerable. "
        "Add one; the columns answer and passage are optional."
    )


def table_rows(lines: Iterable[tuple[str, Sequence[str]]]) -> Iterator[Row]:
    """`lines` are places and cells. Titles above the header, blank rows and repeats of the header are passed over."""
    names: list[str] = []
    for place, raw in lines:
        cells = [cell.strip() for cell in raw]
        if is_header(cells):
            names = cells
            keys = [key for key in map(key_of, names) if key and not _PASSAGE.fullmatch(key)]
            if len(set(keys)) < len(keys):
                raise CaseError(f"{place}: two columns have the same name. Rename or remove one.")
        elif names and any(cells):
            if any(cells[len(names) :]):
                raise CaseError(f"{place}: there are more cells than columns. Put quotes around text with a separator.")
            yield Row(place, _fields(names, cells))


def _fields(names: Sequence[str], cells: Sequence[str]) -> dict[str, object]:
    filled = [(name, cell) for name, cell in zip(names, cells, strict=False) if name and cell]
    fields: dict[str, object] = {name: cell for name, cell in filled if not _PASSAGE.fullmatch(key_of(name))}
    if passages := [cell for name, cell in filled if _PASSAGE.fullmatch(key_of(name))]:
        fields["passages"] = passages
    return fields
