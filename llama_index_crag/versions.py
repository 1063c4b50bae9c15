"""Ordering versions as people write them."""

import re

_MAX_LENGTH = 40
_LABEL = re.compile(r"(?:version|ver|v|revision|rev|release|edition|issue|r)(?:[\s._:#-]+|(?=\d))")
_EARLY = ("dev", "draft", "alpha", "beta", "pre", "preview", "rc")
_END = (1, 0, "")

_Part = tuple[int, int, str]


def shown(version: object) -> str:
    """The version as one short line without a label such as "v" or "Rev"; "" for none."""
    if version is None or version != version:  # A table's empty cell is NaN.
        return ""
    text = " ".join("".join(c if c.isprintable() else " " for c in str(version).strip()[:_MAX_LENGTH]).split())
    label = _LABEL.match(text.lower())
    return text[label.end() :] if label else text


def rank(version: str) -> tuple[_Part, ...] | None:
    """A key by which 1.10 follows 1.9, AA follows Z, and 2.0 follows 2.0rc1. None for a mere word, such as "final"."""
    text = version.lower().partition("+")[0]
    if not re.search(r"\d|^[a-z]{1,2}$", text):
        return None
    text = re.sub(r"(?<=\d)([ab])(?=\d)", lambda letter: "alpha" if letter[1] == "a" else "beta", text)
    parts: list[_Part] = []
    for token in [*re.findall(r"\d+|[^\W\d_]+", text), ""]:
        if token.isdecimal():
            parts.append((3, int(token), ""))
            continue
        while len(parts) > 1 and parts[-1] == (3, 0, ""):
            parts.pop()
        parts.append((0, _EARLY.index(token), "") if token in _EARLY else (2, len(token), token) if token else _END)
    return tuple(parts)


def scheme(key: tuple[_Part, ...]) -> int:
    """Ranks compare only within a scheme: nothing says whether revision C came before or after 2."""
    return key[0][0]
