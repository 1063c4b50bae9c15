"""Reading grades from what an LLM wrote. What is in doubt is left unread."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from llama_index_crag.errors import LLMError
from llama_index_crag.runtime.llm_caller import Reply, parse_reply
from llama_index_crag.runtime.secrets import redact
from llama_index_crag.text.clean import without_thinking

SURE = 0.9
"""The score of a plain yes, and of passages that answer together."""
_WORDS = {"yes": SURE, "true": SURE, "partly": 0.5, "no": 0.0, "false": 0.0}
_SYNONYMS = {
    **dict.fromkeys(("passage", "passage_id", "document"), "id"),
    **dict.fromkeys(("grade", "rating", "relevance", "relevant", "verdict"), "score"),
    **dict.fromkeys(("reasoning", "explanation"), "reason"),
}
_CUT = "the LLM's reply was cut at its limit on tokens; raise its max_tokens, or let it think less"

_SCORE = re.compile(r"(yes|partly|no|\d*\.?\d+(?:%|/\d+)?)(?:$|[.,;](?: |$)| [-–(|] ?(?!\d))(.*)", re.IGNORECASE)
"""A score, and perhaps a reason after it."""
_LINE = re.compile(r"(?:\d+\. )?(?:p|passage )(\d{1,5})\b[ :=|-]*(?:score: )?(.*)", re.IGNORECASE)
_NUMBERED = re.compile(r"(\d{1,5})[.):] (.*)")
_ID = re.compile(r"<?(?:passage ?)?p?<?(\d{1,5})>?", re.IGNORECASE)
_BLOCK = re.compile(r"^[ \t>]*+<(?:passage|question)\b[^>\n]*+(.*?)(?:</(?:passage|question)>|\Z)", re.S | re.M)
"""A passage or the question, as the prompt shows them. A tag within a sentence is only a mention."""

Entry = dict[str, str]
"""The fields that a reply gives for one passage, as they were written."""


@dataclass(frozen=True)
class Mark:
    """What a reply says of one passage. `keep` holds strip numbers, from 1."""

    score: float | None
    reason: str = ""
    keep: frozenset[int] = frozenset()
    together: bool = False
    """Whether it answers only when combined with others."""


def read_reply(reply: Reply, prompt: str, count: int, *, shared: bool = False) -> list[Mark]:
    """A mark for each of the prompt's passages. A bare yes or no judges them all, unless the prompt is `shared`."""
    text = _without_prompt(reply.text, prompt)
    # Ending at the last brace drops the entry in which a reply was cut, whose "0.9" would be repaired to 0.
    objects = text[text.find("{") : text.rfind("}") + 1]
    if not (shared or reply.is_cut) and (bare := _bare_grade(text, count)):
        return [Mark(_read_score(bare, top=1), f"the LLM said of the whole set: {bare}")] * count
    # Prose between objects confuses the repair, so an object on a line of its own is also read by itself.
    object_lines = [line for line in text.splitlines() if line.startswith("{") and line.endswith("}")]
    entries = [entry for part in dict.fromkeys([objects, *object_lines]) for entry in _entries_in_json(part)]
    if not any("score" in entry for entry in entries):
        entries = list(_entries_in_lines(text.rpartition("\n")[0] if reply.is_cut else text))
    if not any("score" in entry for entry in entries):
        return [Mark(None, _CUT if reply.is_cut else f"the LLM's reply holds no grades: {redact(text)[:80]!r}")] * count
    marks = _marks_in_order(entries, count)
    quoted = _words_of(" ".join(_BLOCK.findall(prompt)))
    if _grade_like(quoted) & _grade_like(_words_of(text)) and not _is_beyond_doubt(objects, quoted, marks):
        return [Mark(None, "the LLM's reply may quote a grade that is written in a passage")] * count
    return [Mark(None, _CUT) if reply.is_cut and mark.score is None else mark for mark in marks]


def _without_prompt(reply: str, prompt: str) -> str:
    """The LLM's own final words. An echoed passage may forge a grade, and the scoring guide reads like grades."""
    text = _BLOCK.sub("", without_thinking(reply.replace(prompt, "")))
    instructions = set(_BLOCK.sub("", prompt).splitlines())
    return "\n".join(line for line in text.splitlines() if line not in instructions).strip()


def _bare_grade(text: str, count: int) -> str:
    """The one grade of a reply that names no passage, or "". A number can only grade a single one."""
    found = _SCORE.match(" ".join(text.strip("*`\"'! \n").lower().removeprefix("score:").split()))
    if found is None:
        return ""
    grade, reason = found.groups()
    if grade not in _WORDS:
        return grade if count == 1 and not reason else ""
    is_hedged = any(word in ("yes", "but", "however", "sorry") or _ID.fullmatch(word) for word in _words_of(reason))
    return "" if is_hedged else grade


def _words_of(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def _grade_like(words: Sequence[str]) -> set[tuple[str, str]]:
    """The pairs of words that could be read as a grade, such as "score 1" and "P2 yes"."""
    names = {"score", "passage", *(word for word in words if _LINE.match(word))}
    return {(name, value) for name, value in pairwise(words) if name in names}


def _is_beyond_doubt(objects: str, quoted: Sequence[str], marks: Sequence[Mark]) -> bool:
    """Whether this JSON is the LLM's own: it needs no repair, has one score a passage, and is not itself quoted."""
    try:
        json.loads(f"[{objects}]")
    except (ValueError, RecursionError):
        return False
    has_one_each = objects.lower().count('"score"') == len(marks) and all(mark.score is not None for mark in marks)
    return has_one_each and " ".join(_words_of(objects)) not in " ".join(quoted)


def _entries_in_json(objects: str) -> list[Entry]:
    with suppress(LLMError, RecursionError):
        # In a list, because of several objects side by side only the last would be read.
        return list(_entries_within(parse_reply(f"[{objects}]", list)))
    return []


def _entries_within(value: object) -> Iterator[Entry]:
    """Each object at any depth, and each field that is named for a passage, such as `"P1": 0.9`."""
    if isinstance(value, list):
        for item in value:
            yield from _entries_within(item)
    elif isinstance(value, dict):
        written = {name.lower(): str(item).strip() for name, item in value.items() if item is not None}
        yield {_SYNONYMS[name]: item for name, item in written.items() if name in _SYNONYMS} | written
        for name, item in value.items():
            if _LINE.fullmatch(name):
                fields = item if isinstance(item, dict) else {"score": item}
                yield from _entries_within({"id": name, **fields})
            elif name.lower() != "reason":
                yield from _entries_within(item)


def _entries_in_lines(text: str) -> Iterator[Entry]:
    """Lines such as `P1: 0.9 - states it` and `together: P1, P2`, and the rows of a table."""
    columns: list[str] = []
    last_id = ""
    for raw in text.replace("*", "").splitlines():
        line = " ".join(raw.split()).strip("-| ")
        cells = [cell.strip() for cell in line.lower().split("|")]
        if "score" in cells[1:]:
            columns = ["id", *cells[1:]]
        elif len(cells) == len(columns):
            yield dict(zip(columns, map(str.strip, line.split("|")), strict=True))
        elif line.lower().startswith("together:"):
            yield {"together": line.partition(":")[2]}
        elif found := _LINE.match(line.removeprefix("id: ")) or _NUMBERED.match(line):
            last_id = found[1]
            if scored := _SCORE.match(found[2]):
                yield {"id": last_id, "score": scored[1], "reason": scored[2].strip(" )")}
        elif last_id and line.lower().startswith("score:"):
            yield {"id": last_id, "score": line.partition(":")[2].strip()}


def _marks_in_order(entries: Sequence[Entry], count: int) -> list[Mark]:
    """Entries are matched by id, never by position. A single passage needs none."""
    scored = [entry for entry in entries if "score" in entry]
    numbers = [_number_in_id(entry.get("id", "P1" if count == 1 else "")) for entry in scored]
    if 0 in numbers:
        return [Mark(None, "the LLM renumbered the passages")] * count
    asked_for = [entry for entry, number in zip(scored, numbers, strict=True) if number and number <= count]
    top = _top_of_scale([_read_number(entry["score"]) or 0 for entry in asked_for])
    if top is None:
        return [Mark(None, "the scale of the LLM's scores cannot be told")] * count
    named = next((entry["together"] for entry in reversed(entries) if "together" in entry), "")
    together = {_number_in_id(word) for word in _words_of(named)}
    marks = []
    for number in range(1, count + 1):
        own = [entry for entry, owner in zip(scored, numbers, strict=True) if owner == number]
        scores = {_read_score(entry["score"], top) for entry in own}
        if len(scores) != 1 or None in scores:
            marks.append(Mark(None, "the LLM's reply has no one readable score for this passage"))
            continue
        keep = _strip_numbers(own[-1].get("keep", ""))
        marks.append(Mark(scores.pop(), redact(own[-1].get("reason", "")), keep, together=number in together))
    return marks


def _top_of_scale(numbers: Sequence[float]) -> int | None:
    """What a reply's bare numbers are out of. A highest score of 4 fits 5 and 10 alike."""
    highest = max(numbers, default=0)
    if highest <= 1 or any(0 < number < 1 for number in numbers):
        return 1
    if highest <= 5:
        return None
    return 10 if highest <= 10 else 100


def _read_score(written: str, top: int) -> float | None:
    if written.lower() in _WORDS:
        return _WORDS[written.lower()]
    part, _, whole = written.replace("%", "/100").partition("/")
    number = _read_number(part)
    out_of = _read_number(whole) if whole else top
    return number / out_of if number is not None and out_of and 0 <= number <= out_of else None


def _read_number(written: str) -> float | None:
    with suppress(ValueError):
        return float(written.replace(",", "."))
    return None


def _strip_numbers(written: str) -> frozenset[int]:
    ranges = re.findall(r"(?<![\d.-])(\d{1,4})(?: ?[-–] ?(\d{1,3}))?(?![\d.])", written)
    return frozenset(number for low, high in ranges for number in range(int(low), int(high or low) + 1))


def _number_in_id(name: str) -> int | None:
    """The number in an id written as 1, "P1", "<P1>" or "Passage 1"."""
    found = _ID.fullmatch(name)
    return int(found[1]) if found else None
