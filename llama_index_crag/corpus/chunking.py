"""Cutting text into chunks. LlamaIndex's splitter needs nltk's data, which hard-linked installs cannot load."""

import re

CHUNK_SIZE = 1000
"""Characters. About 256 tokens of English, which is what the embedder was trained on."""

# Where to cut, best first: before a heading, between paragraphs, sentences, lines, words.
_CUTS = [
    re.compile(pattern)
    for pattern in (r"\n(?=#{1,6} )", r"\n\n", r"[.!?]\n", r"\|\n", r"(?<=\w{3})[.!?] |[。！？]", r"\n", r"\s")
]
_HEADING = re.compile(r"^#{1,6} .{1,150}$", re.MULTILINE)
_FENCE = re.compile(r" {0,8}(`{3,9}(?=[^`]*$)|~{3,9})")
_TABLE_HEAD = re.compile(r"^\|.{1,300}\n\|[ :|-]{3,300}$", re.MULTILINE)


def chunk(text: str, size: int = CHUNK_SIZE) -> list[str]:
    """Pieces of at most `size` characters, each after the heading, table header or code fence that it falls under."""
    chunks = []
    start, heading, table, fence = 0, "", "", ""
    while start < len(text):
        end = _cut(text, start, size)
        piece, start = text[start:end].strip(), end
        if not piece:
            continue
        context = heading + "\n\n" if heading and (fence or not _HEADING.match(piece)) else ""
        if fence:
            context += fence + "\n"
        elif table and piece.startswith("|") and not _TABLE_HEAD.match(piece):
            context += table + "\n"
        chunks.append(context + piece)
        heading, fence = _open_after(piece, heading, fence)
        table = [table, *_TABLE_HEAD.findall(piece)][-1] if piece.rpartition("\n")[2].startswith("|") else ""
    return chunks


def _open_after(piece: str, heading: str, fence: str) -> tuple[str, str]:
    """The heading and the code fence in force at the end of a piece. A comment in code looks like a heading."""
    for line in piece.split("\n"):
        if fence:
            fence = "" if line.lstrip().startswith(fence) else fence
        elif opened := _FENCE.match(line):
            fence = opened[1]
        elif _HEADING.match(line):
            heading = line
    return heading, fence


def _cut(text: str, start: int, size: int) -> int:
    if len(text) - start <= size:
        return len(text)
    for pattern in _CUTS:
        if ends := [match.end() for match in pattern.finditer(text, start + size // 3, start + size)]:
            return ends[-1]
    return start + size
