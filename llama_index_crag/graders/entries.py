"""Finding the entries in an LLM's reply, whether it wrote JSON, broken JSON or a list of lines."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

Entry = dict[str, str]
"""Field names in lower case, with their values as written."""

ID = r"(?:passage|document|doc|node)?[ _#-]?p?(\d{1,5})"
_ID = re.compile(ID, re.IGNORECASE)
_STRING = r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?"""
_LIST = r"\[(?:[^\[\]{}]|\[[^\[\]{}]{0,100}+\]){0,4000}+\]"
_TOKEN = re.compile(
    rf"""(?<!\w)["']?(?P<name>\w[\w ]{{0,30}}+)["']?\s{{0,40}}+:\s{{0,40}}+
        (?P<value>\{{|{_STRING}|{_LIST}|[^\s,\[\]{{}}]++(?:,\d++)?)|(?P<brace>[{{}}])""",
    re.VERBOSE | re.DOTALL,
)
_LINE = re.compile(rf"(?:id[:=] ?)?[\[(\"]?{ID}(?:[\])\"]|\.(?!\d)|(?=[ :=,|]|$))[ :=,|–—]*(?:- )?(.*)", re.IGNORECASE)
_FIELD = re.compile(r"\b(score|grade|rating|reason|keep|strips|together)\"? ?[:=] ?", re.IGNORECASE)


def number_of(name: str) -> int | None:
    """The number in an id written as 1, "1", "P1" or "Passage 1"."""
    found = _ID.fullmatch(re.sub("[<>]", "", name).strip())
    return int(found[1]) if found else None


def in_objects(reply: str) -> list[Entry]:
    """Each `{...}`, closed or cut short. A string is skipped whole, so JSON quoted in a reason is never an entry."""
    entries: list[Entry] = []
    open_: list[Entry] = []
    at = reply.find("{")
    while at >= 0 and (token := _TOKEN.search(reply, at)):
        at = token.end()
        name, value = (token["name"] or "").strip().lower(), token["value"]
        if token["brace"] == "}":
            open_.pop()
            at = at if open_ else reply.find("{", at)
        elif token["brace"] or value == "{":
            open_.append({} if number_of(name) is None else {"id": name})
            entries.append(open_[-1])
        elif at < len(reply):  # A value that ends the reply may be the start of another: 0 of 0.9.
            if number_of(name) is None:
                if name in open_[-1] and name in ("id", "score") and open_[-1][name] != _unquote(value):
                    value = "repeated"
                open_[-1][name] = _unquote(value)
            else:
                entries.append({"id": name, "score": _unquote(value)})
    return [entry for entry in entries if entry]


def in_lines(reply: str) -> list[Entry]:
    """Entries such as `P1: 0.9 - states it`, a table's rows, or an id with `score:` on a line below."""
    entries: list[Entry] = [{}]
    seen: set[str] = set()
    for raw in _labelled(reply.splitlines()):
        line = " ".join(raw.replace("*", "").replace("`", "").split()).lstrip("-•#|> ")
        line = re.sub(r"^\d{1,3}[.)] (?=P\d|Passage)", "", line)
        if found := _LINE.match(line):
            if found[1] in seen and re.match(r" [^\W\d]", line[found.end(1) :]) and line.endswith("."):
                continue  # A sentence about a passage that has its entry: "P2 is about another product."
            seen.add(found[1])
            entries.append({"id": found[1]})
            line = found[2]
        lead, *fields = _FIELD.split(line)
        if found and lead.strip():
            entries[-1]["score"] = lead
        for name, value in zip(fields[::2], fields[1::2], strict=True):
            entries[-1][name.lower()] = value.strip(' ,;|"')
    return [entry for entry in entries if entry]


def _labelled(lines: Iterable[str]) -> Iterator[str]:
    """The lines, with each cell of a table named after its column if one of those is the score."""
    labels: list[str] = []
    for line in lines:
        cells = [cell.strip(" *`") for cell in line.strip().strip("|").split("|")]
        if len(cells) > 1 and "score" in map(str.lower, cells[1:]):
            labels = [f"{cell}: " if _FIELD.fullmatch(f"{cell}:") else "" for cell in cells]
        elif len(cells) == len(labels):
            yield " | ".join([cells[0], *(label + cell for label, cell in zip(labels, cells, strict=True) if label)])
        else:
            yield line


def _unquote(value: str) -> str:
    if value[0] not in "\"'":
        return value
    with suppress(ValueError):
        return str(json.loads(value, strict=False))
    return value.strip(value[0])
