"""Reads the manual's Markdown: Python blocks, links and anchors."""

import re
from dataclasses import dataclass

NOT_RUN = re.compile(r"The tests do not run this block, since \S.*\n\n\Z")
_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Block:
    code: str  # Padded with blank lines, so that a traceback gives the line of the page.
    runs: bool


def blocks(text):
    found = []
    for fence in _FENCE.finditer(text):
        if fence[2] in ("python", "py"):
            before = text[: fence.start()]
            code = re.sub(f"(?m)^{fence[1]}", "", fence[3])
            found.append(Block("\n" * (before.count("\n") + 1) + code, not NOT_RUN.search(before)))
    return found


def links(text):
    prose = re.sub(r"`[^`\n]*`", "", _FENCE.sub("", text))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if not re.match(r"[a-z]+:", link)]


def anchors(text):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.+)$", _FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in links(page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text("utf-8"))):
            broken.append(link)
    return broken
