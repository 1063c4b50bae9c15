"""Writing a grid of cells as Markdown tables, in which each value stands under its own header."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from llama_index_crag.readers.content import check_length

_NUMBER = re.compile(r"\W{0,4}\d[\d\W]*")
_UNIT = re.compile(r"[$£€¥%]\w{0,3}|[(\[].{1,12}[)\]]|USD|EUR|GBP|[kmc]?[gml]|°[CF]")
_OPENS_A_BLOCK = re.compile(r"^(#+ |```|~~~)")
_LONGEST_HEADER = 400
"""Characters. A table with a longer header is written as several, so that a chunk has room for rows as well."""
_MOST_HEADER_ROWS = 3


@dataclass(eq=False, slots=True)
class Cell:
    """A merged cell is one object that stands at every position which it covers."""

    text: str

    def __post_init__(self) -> None:
        self.text = " ".join(self.text.split()).replace("|", "\\|")


EMPTY = Cell("")
Row = Sequence[Cell]


def format_sheet(rows: Sequence[Row]) -> str:
    """A sheet may hold several tables, one below the other. An empty row alone does not start a new one."""
    check_length(sum(len(cell.text) + 1 for row in rows for cell in row if cell.text))
    tables: list[list[Row]] = [[]]
    for block in _blocks_between_empty_rows(rows):
        if tables[-1] and _starts_a_table(block, above=tables[-1]):
            tables.append([])
        tables[-1] += block
    return "\n\n".join(map(format_table, tables))


def _blocks_between_empty_rows(rows: Sequence[Row]) -> Iterator[list[Row]]:
    block: list[Row] = []
    for row in [*rows, ()]:
        if _filled(row):
            block.append(row)
        elif block:
            yield block
            block = []


def _starts_a_table(block: list[Row], above: list[Row]) -> bool:
    """Whether the block opens with words where the rows above have numbers, or is wider than a few lines above it."""
    header = next((row for row in block if len(_filled(row)) > 1), None)
    if header is None or header is block[-1]:
        return False
    if len(above) < 10 and all(len(_filled(row)) <= 2 < len(_filled(header)) for row in above):
        return True
    if any(_NUMBER.fullmatch(cell.text) for cell in header):
        return False
    below = block[block.index(header) + 1]
    numbered = [{at for at, cell in enumerate(row) if _NUMBER.fullmatch(cell.text)} for row in (above[-1], below)]
    return bool(numbered[0] and numbered[1]) and all(at < len(header) and header[at].text for at in numbered[1])


def format_table(rows: Sequence[Row], header_rows: int = 1) -> str:
    """Titles above the header become lines of text. A merged cell is repeated wherever it applies."""
    rows = [row for row in rows if _filled(row)]
    columns = sorted({at for row in rows for at, cell in enumerate(row) if cell.text})
    check_length(len(rows) * len(columns) + sum(len(cell.text) for row in rows for cell in row))
    rows = [[row[at] if at < len(row) else EMPTY for at in columns] for row in rows]
    count = next((at for at, row in enumerate(rows) if _filled(row) != [row[0]]), len(rows))
    titles = [_OPENS_A_BLOCK.sub(r"\\\g<0>", row[0].text) for row in rows[:count]]
    rows = rows[count:]
    if not rows:
        return "\n".join(titles)
    depth = _depth_of_header(rows, header_rows - count)
    header = [" ".join(cell.text for cell in _filled(column)) for column in zip(*rows[:depth], strict=True)]
    body = [[row[0].text, *[""] * (len(row) - 1)] if len(set(row)) == 1 else _texts(row) for row in rows[depth:]]
    tables = [
        "\n".join(_line([row[at] for at in group]) for row in (header, ["---"] * len(header), *body))
        for group in _groups_of_columns(header)
    ]
    return "\n\n".join([*titles, *tables])


def _depth_of_header(rows: Sequence[Row], stated: int) -> int:
    depth = stated if 1 < stated <= _MOST_HEADER_ROWS and stated < len(rows) else 1
    while depth < min(_MOST_HEADER_ROWS, len(rows) - 1) and _continues_header(*rows[depth - 1 : depth + 2]):
        depth += 1
    return depth


def _continues_header(above: Row, row: Row, below: Row) -> bool:
    """Whether a row divides a merged heading, names the columns under a row of groups, or gives their units."""
    has_no_label = not row[0].text or row[0] is above[0]
    # pandas leaves the corner empty, and writes the name of the columns' level below it.
    if (has_no_label or not above[0].text) and len(_filled(above)) < sum(bool(cell.text) for cell in above):
        return True
    stands_over_numbers = [cell for cell, under in zip(row, below, strict=True) if _NUMBER.fullmatch(under.text)]
    if not _filled(stands_over_numbers) or any(_NUMBER.fullmatch(cell.text) for cell in row):
        return False
    if has_no_label:
        return all(_UNIT.fullmatch(cell.text) for cell in _filled(row[1:]))
    return all(cell.text for cell in row) and not all(cell.text for cell in above[1:])


def _groups_of_columns(header: Sequence[str]) -> Iterator[list[int]]:
    """Every group starts with the first column, which usually names the row."""
    group = [0]
    for at in range(1, len(header)):
        if len(group) > 1 and sum(max(3, len(header[each])) + 3 for each in (*group, at)) > _LONGEST_HEADER:
            yield group
            group = [0]
        group.append(at)
    yield group


def _filled(row: Row) -> list[Cell]:
    """The cells that hold text, with a merged cell counted once."""
    return [cell for cell in dict.fromkeys(row) if cell.text]


def _texts(row: Row) -> list[str]:
    return [cell.text for cell in row]


def _line(texts: Sequence[str]) -> str:
    return "|" + "".join(f" {text} |" if text else " |" for text in texts)
