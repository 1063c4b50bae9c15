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
_TABLE_HEAD = re.compile(r"^\|.{1,300}\n\|[ :|-]{3,300}$", re.MULTILINE)


def chunk(text: str, size: int = CHUNK_SIZE) -> list[str]:
    """Pieces of at most `size` characters, each after the heading and the table header that it falls under."""
    chunks = []
    start, heading, table = 0, "", ""
    while start < len(text):
        end = _cut(text, start, size)
        piece, start = text[start:end].strip(), end
        if not piece:
            continue
        context = "" if _HEADING.match(piece) or not heading else heading + "\n\n"
        if table and piece.startswith("|") and not _TABLE_HEAD.match(piece):
            context += table + "\n"
        chunks.append(context + piece)
        heading = [heading, *_HEADING.findall(piece)][-1]
        table = [table, *_TABLE_HEAD.findall(piece)][-1] if piece.rpartition("\n")[2].startswith("|") else ""
    return chunks


def _cut(text: str, start: int, size: int) -> int:
    if len(text) - start <= size:
        return len(text)
    for pattern in _CUTS:
        if ends := [match.end() for match in pattern.finditer(text, start + size // 3, start + size)]:
            return ends[-1]
    return start + size
