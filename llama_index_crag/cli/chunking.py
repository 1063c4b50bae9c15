"""Cutting Markdown into chunks that can each be understood alone."""

import re

CHUNK_SIZE = 1000
"""Characters. About 256 tokens of English, which is what the embedder was trained on."""
_LONGEST_ROW = 4
"""Chunks. A table's row is kept whole up to this length."""

# Where to cut, best first: before a heading, between paragraphs, sentences, lines, words.
_CUTS = [
    re.compile(pattern)
    for pattern in (r"\n(?=#{1,6} )", r"\n\n", r"[.!?]\n", r"\|\n", r"(?<=\w{3})[.!?] |[。！？]", r"\n", r"\s")
]
_HEADING = re.compile(r"^#{1,6} .{1,150}$", re.MULTILINE)
_FENCE = re.compile(r" {0,8}(`{3,9}(?=[^`]*$)|~{3,9})")
_TABLE = re.compile(r"^( {0,8}\|.{1,2000}\n {0,8}\|[ :|-]{3,2000})$(?:\n {0,8}\|.*)*+", re.MULTILINE)
_TO_LAST_LINE_OF_BLANKS = re.compile(r"\A\s*\n")


def chunk(text: str, size: int = CHUNK_SIZE) -> list[str]:
    """Pieces of at most `size` characters, each after the heading, table header or code fence that it falls under.

    A piece is longer only where that keeps a table's row whole.
    """
    chunks = []
    tables = _TABLE.finditer(text)
    table = next(tables, None)  # The first that has not ended.
    start = 0
    heading = fence = ""
    while start < len(text):
        header = table[1] if table and table.start() < start < table.end() else ""
        end = _find_cut(text, start, size)
        while table and table.end() <= end:
            table = next(tables, None)
        if table and table.start() < end:
            end = _cut_between_rows(table, start, end, size)
            table = next(tables, None) if end >= table.end() else table
        piece = text[start:end].rstrip()
        start = end
        piece = _TO_LAST_LINE_OF_BLANKS.sub("", piece) if fence else piece.lstrip()  # Code keeps its indentation.
        if not piece:
            continue
        context = heading + "\n\n" if heading and (fence or not _HEADING.match(piece)) else ""
        if fence or header:
            context += (fence or header) + "\n"
        chunks.append(context + piece)
        headings, fence = _headings_and_open_fence(piece, fence)
        heading = headings[-1] if headings else heading
    return chunks


def headings_in(text: str) -> list[str]:
    """The words of each heading in a chunk."""
    return [heading.lstrip("#").strip().removesuffix(" #") for heading in _headings_and_open_fence(text, "")[0]]


def _headings_and_open_fence(piece: str, fence: str) -> tuple[list[str], str]:
    """A comment in code looks like a heading, so fences are followed, from the one that is open at the start."""
    headings = []
    for line in piece.split("\n"):
        if fence:
            fence = "" if line.lstrip().startswith(fence) else fence
        elif opened := _FENCE.match(line):
            fence = opened[1]
        elif _HEADING.match(line):
            headings.append(line)
    return headings, fence


def _find_cut(text: str, start: int, size: int) -> int:
    if len(text) - start <= size:
        return len(text)
    for pattern in _CUTS:
        if ends := [match.end() for match in pattern.finditer(text, start + size // 3, start + size)]:
            return ends[-1]
    return start + size


def _cut_between_rows(table: re.Match[str], start: int, cut: int, size: int) -> int:
    """Move a cut inside a table to the end of a row. The header stays with the first row."""
    text = table.string
    first_row = table.end(1) + 1
    row = text.rfind("\n", start, cut) + 1
    if row > max(start, first_row):
        return row
    if table.start() - start >= size // 3:
        return table.start()
    row = max(start, first_row)
    row_end = text.find("\n", row, row + _LONGEST_ROW * size) + 1
    if not row_end and table.end() <= row + _LONGEST_ROW * size:
        return table.end()
    return row_end or max(cut, first_row)
