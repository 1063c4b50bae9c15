"""Reading grades from what an LLM wrote. What is in doubt is left unread."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, model_validator

from llama_index_crag.errors import LLMError
from llama_index_crag.runtime.llm_caller import Reply, parse_reply
from llama_index_crag.runtime.secrets import redact
from llama_index_crag.text.clean import without_thinking

SURE = 0.9
"""The score of a plain yes, and of passages that answer together."""
_CUT = "the LLM's reply was cut at its limit on tokens; raise its max_tokens, or let it think less"
_WORDS = {
    **dict.fromkeys(("yes", "true", "correct", "relevant"), SURE),
    **dict.fromkeys(("partly", "partial", "partially", "ambiguous"), 0.5),
    **dict.fromkeys(("no", "false", "incorrect", "irrelevant", "not relevant"), 0.0),
}
_ID_FIELDS = AliasChoices("id", "passage_id", "passage", "node_id", "document", "doc")
_SCORE_FIELDS = AliasChoices(
    "score", "grade", "rating", "relevance", "relevance_score", "relevant", "answers", "verdict"
)
_SCORE = re.compile(
    rf"(?:(?P<word>{'|'.join(_WORDS)})|(?P<number>\d{{1,3}}(?:[.,]\d{{1,20}})?+|\.\d{{1,20}}+)"
    r"(?: ?(?P<percent>%)| ?(?:/|out of) ?(?P<top>\d{1,3}+))?)"
    r"(?: ?$|[.,;:!](?: |$)| ?[|(–—] ?(?!\d)| - (?!\d))(?P<rest>.*)",
    re.IGNORECASE | re.DOTALL,
)
_HEDGE = re.compile(r"\b(?:yes|no(?=[.,!]|\s*$)|but|however|sorry|(?:p|passage )\d+)\b", re.IGNORECASE | re.MULTILINE)
_ECHO = re.compile(r"^[ \t>]*+<(passage|question)\b.*?(?:</\1>|\Z)", re.DOTALL | re.MULTILINE)
"""An echoed block starts a line, as in the prompt. A tag named within a sentence is only a mention."""
_MAX_REPLY = 500_000

_ID = r"(?:passage|document|doc|node)?[ _#-]?p?(\d{1,5})"
_WHOLE_ID = re.compile(_ID, re.IGNORECASE)
_LINE = re.compile(rf"(?:id[:=] ?)?[\[(]?{_ID}(?:[\])]|\.(?!\d)|(?=[ :=,|]|$))[ :=,|–—]*(?:- )?(.*)", re.IGNORECASE)
_FIELD = re.compile(r"\b(score|grade|rating|reason|keep|strips|together) ?[:=] ?", re.IGNORECASE)


class _Entry(BaseModel):
    """One entry of a reply, under whichever names the LLM chose. The values are still as it wrote them."""

    id: str = Field(default="", validation_alias=_ID_FIELDS)
    score: str = Field(default="", validation_alias=_SCORE_FIELDS)
    reason: str = Field(default="", validation_alias=AliasChoices("reason", "reasoning", "explanation"))
    keep: str = Field(default="", validation_alias=AliasChoices("keep", "strips"))
    together: str = ""

    @model_validator(mode="before")
    @classmethod
    def _as_text(cls, fields: Mapping[str, Any]) -> dict[str, str]:
        return {name.strip().lower(): str(value).strip() for name, value in fields.items() if value is not None}


@dataclass(frozen=True)
class Mark:
    """What a reply says of one passage. `keep` holds strip numbers, from 1."""

    score: float | None
    reason: str = ""
    keep: frozenset[int] = frozenset()


@dataclass(frozen=True)
class GradedReply:
    """One mark for each passage, in the prompt's order, and the places of those that answer only together."""

    marks: list[Mark]
    together: frozenset[int] = frozenset()


def read_reply(reply: Reply, prompt: str, count: int, *, shared: bool = False) -> GradedReply:
    """Read the reply to a prompt with the passages P1 to P`count`. A bare yes or no cannot judge a `shared` one."""
    text = _without_prompt(reply.text, prompt)
    # Prose between objects confuses the repair, so an object on a line of its own is also read by itself.
    object_lines = [line for line in text.splitlines() if line.startswith("{") and line != text]
    entries = [entry for part in (text, *object_lines) for entry in _entries_in_json(part)]
    if not any(entry.score for entry in entries):
        whole = None if shared or reply.is_cut else _mark_of_whole_set(text, count)
        if whole:
            return GradedReply([whole] * count)
        # A cut "0.9" would be read as 0, so the last line of a cut reply is dropped.
        entries = _entries_in_lines(text.rpartition("\n")[0] if reply.is_cut else text)
    marks = _marks_in_order([entry for entry in entries if entry.score], count, text)
    if reply.is_cut:
        marks = [Mark(None, _CUT) if mark.score is None else mark for mark in marks]
    if all(mark.score is None for mark in marks):
        return GradedReply(marks)
    named = next((entry.together for entry in reversed(entries) if entry.together), "")
    return GradedReply(marks, frozenset(number - 1 for number in _read_ids(named) if 1 <= number <= count))


def _without_prompt(reply: str, prompt: str) -> str:
    """The LLM's own final words. An echoed passage may forge a grade, and the scoring guide reads like grades."""
    text = _ECHO.sub("", without_thinking(reply[:_MAX_REPLY].replace(prompt, "")))
    instructions = set(_ECHO.sub("", prompt).splitlines())
    return "\n".join(line for line in text.splitlines() if line not in instructions).strip()


def _entries_in_json(text: str) -> list[_Entry]:
    # Ending at the last brace drops the entry in which a reply was cut, whose "0.9" would be repaired to 0.
    objects = text[text.find("{") : text.rfind("}") + 1]
    with suppress(LLMError, RecursionError):
        # In a list, because of several objects side by side only the last would be read.
        return list(_entries_within(parse_reply(f"[{objects}]", list)))
    return []


def _entries_within(value: object) -> Iterator[_Entry]:
    """Each object at any depth, and each field that is named for a passage, such as `"P1": 0.9`."""
    if isinstance(value, list):
        for item in value:
            yield from _entries_within(item)
    elif isinstance(value, dict):
        yield _Entry.model_validate(value)
        for name, item in value.items():
            if _number_in_id(name) is None:
                yield from _entries_within(item)
            else:
                fields = item if isinstance(item, dict) else {"score": item}
                yield _Entry.model_validate({"id": name, **fields})


def _entries_in_lines(text: str) -> list[_Entry]:
    """Entries such as `P1: 0.9 - states it`, a table's rows, or an id with `score:` on a line below."""
    rows: list[dict[str, str]] = [{}]
    columns: list[str] = []
    for raw in text.replace("*", "").replace("`", "").splitlines():
        cells = [cell.strip() for cell in raw.strip().strip("|").split("|")]
        if "score" in map(str.lower, cells[1:]):
            columns = ["id", *cells[1:]]
            continue
        if len(cells) == len(columns):
            rows.append(dict(zip(columns, cells, strict=True)))
            continue
        line = re.sub(r"^\d{1,3}[.)] (?=P\d|Passage)", "", " ".join(raw.split()).lstrip("-•#|> "))
        with_id = _LINE.match(line)
        lead, *fields = _FIELD.split(with_id[2] if with_id else line)
        if with_id:
            rows.append({"id": with_id[1]})
            if _SCORE.fullmatch(lead.strip()):  # Or else it is prose, as in "P2 is about another product."
                rows[-1]["score"] = lead
        for name, value in zip(fields[::2], fields[1::2], strict=True):
            rows[-1][name] = value.strip(' ,;|"')
    return [_Entry.model_validate(row) for row in rows]


def _mark_of_whole_set(text: str, count: int) -> Mark | None:
    """A bare yes or no judges every passage; a bare number can only judge a single one."""
    bare = re.sub(r"^(?:final )?answer: ?", "", text.replace("*", "").strip("`\"' \n"), flags=re.IGNORECASE)
    found = _SCORE.fullmatch(re.sub(r"^(\w+)[.!]? *\n", r"\1. ", bare))
    if not found or _HEDGE.search(found["rest"]):
        return None
    if found["number"] and (count > 1 or found["rest"]):
        return None
    score = _read_score(found[0], 1)
    return None if score is None else Mark(score, f"the LLM said of the whole set: {redact(bare)}")


def _marks_in_order(entries: Sequence[_Entry], count: int, text: str) -> list[Mark]:
    """A mark for each passage. Entries are matched by id, never by position, and extra ones are ignored."""
    by_number = defaultdict(list)
    needs_ids = count > 1 or any(entry.id for entry in entries)
    for entry in entries:
        by_number[_number_in_id(entry.id) if needs_ids else 1].append(entry)
    if 0 in by_number and count not in by_number:
        return [Mark(None, "the LLM renumbered the passages")] * count
    by_passage = [by_number[number] for number in range(1, count + 1)]
    if not any(by_passage):
        why = f"the LLM's reply holds no grades: {redact(text)[:80]!r}" if text else "the LLM gave no final reply"
        return [Mark(None, why)] * count
    scale = _top_of_scale([entry.score for own in by_passage for entry in own])
    return [_read_mark(own, scale) for own in by_passage]


def _read_mark(entries: Sequence[_Entry], scale: int | None) -> Mark:
    if not entries:
        return Mark(None, "the LLM's reply has no entry for this passage")
    scores = {_read_score(entry.score, scale) for entry in entries}
    if len(scores) > 1:
        return Mark(None, "the LLM gave this passage different scores")
    [score] = scores
    entry = entries[-1]
    found = _SCORE.fullmatch(entry.score)
    if score is None or not found:
        return Mark(None, f"the LLM's score is unreadable: {redact(entry.score)[:40]!r}")
    reason = entry.reason or found["rest"].strip(" |)")
    return Mark(score, redact(reason), _strip_numbers(entry.keep))


def _top_of_scale(scores: Sequence[str]) -> int | None:
    """What the reply's bare numbers are out of. None if that cannot be told: a top score of 4 fits 5 and 10 alike."""
    found = filter(None, map(_SCORE.fullmatch, scores))
    numbers = [_number(one) for one in found if one["number"] and not (one["percent"] or one["top"])]
    top = max(numbers, default=0)
    if top <= 1 or any(0 < number < 1 for number in numbers):
        return 1
    if top <= 5 or top > 100:
        return None
    return 10 if top <= 10 else 100


def _read_score(written: str, scale: int | None) -> float | None:
    found = _SCORE.fullmatch(written)
    if not found:
        return None
    if found["word"]:
        return _WORDS.get(found["word"].lower())
    number = _number(found)
    if number == 0:
        return 0.0
    if found["percent"]:
        scale = 100
    elif found["top"]:
        scale = int(found["top"])
    return number / scale if scale and number <= scale else None


def _number(found: re.Match[str]) -> float:
    return float(found["number"].replace(",", "."))


def _strip_numbers(written: str) -> frozenset[int]:
    ranges = re.findall(r"(?<![\d.-])(\d{1,4})(?: ?[-–] ?(\d{1,3}))?(?![\d.])", written[:4000])
    return frozenset(number for low, high in ranges for number in range(int(low), int(high or low) + 1))


def _read_ids(written: str) -> list[int]:
    """The ids in a list of nothing but ids."""
    parts = written[:4000].replace(" and ", ",").split(",")
    numbers = [_number_in_id(part.strip("[]\"' \n\t\r.")) for part in parts]
    ids = [number for number in numbers if number is not None]
    return ids if len(ids) == len(parts) else []


def _number_in_id(name: str) -> int | None:
    """The number in an id written as 1, "P1", "<P1>" or "Passage 1"."""
    found = _WHOLE_ID.fullmatch(name.replace("<", "").replace(">", "").strip())
    return int(found[1]) if found else None
