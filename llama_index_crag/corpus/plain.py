"""Text and Markdown files."""

import re

from llama_index_crag.corpus.content import Content
from llama_index_crag.corpus.decoding import decode

_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)\n---[ \t]*\n", re.DOTALL)
_TITLE_FIELD = re.compile(r"^title:(.*)$", re.MULTILINE | re.IGNORECASE)
_HEAD = 4096


def read_plain(data: bytes) -> Content:
    """The title is that of the front matter, else the heading that opens the file."""
    text = "\n".join(line.rstrip() for line in decode(data).strip().split("\n"))
    return Content(_title(text[:_HEAD]), (text,))


def _title(head: str) -> str:
    if front := _FRONT_MATTER.match(head):
        if field := _TITLE_FIELD.search(front[1]):
            return field[1].strip(" \t\"'")
        head = head[front.end() :].lstrip()
    first, second = [*head.split("\n", 2), ""][:2]
    if first.startswith(("# ", "#\t")):
        return first[1:].strip().removesuffix(" #")
    return first.strip() if set(second) == {"="} else ""
