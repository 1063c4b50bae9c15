"""Checking one row's fields, and making a case of them."""

from collections.abc import Mapping
from typing import Any

from llama_index_crag.tuning.case import FORMAT, Case, CasePassage
from llama_index_crag.tuning.readers.booleans import boolean
from llama_index_crag.tuning.readers.rows import Row, quoted

_ALIASES = {"questions": "question", "answer": "answers", "passage": "passages", "labeled_by": "labelled_by"}
_KEYS = {"id", "question", "answerable", "passages", "answers", "web", "recorded", "metadata", "labelled_by", "sample"}


def key_of(name: object) -> str:
    """A column's name, whatever its case, spacing and closing punctuation."""
    key = "_".join(str(name).casefold().strip().rstrip("?:*").replace("-", " ").split())
    return _ALIASES.get(key, key)


def case_of(row: Row, default_id: str) -> tuple[Case, bool]:
    """The case, and whether the row states its passages. Unknown fields become metadata."""
    if not isinstance(row.value, Mapping):
        raise row.error(f"a case is an object with question and answerable; got {quoted(row.value)}")
    fields = {key_of(name): value for name, value in row.value.items() if value is not None}
    others = {str(name): value for name, value in row.value.items() if key_of(name) not in _KEYS}
    # In a table, "format" is a column of the user's own, and its cells are text.
    if isinstance(others.get("format"), int) and (version := others.pop("format")) != FORMAT:
        raise row.error(f"the case has format {version}, and this version reads {FORMAT}. Upgrade llama-index-crag")
    if "answerable" not in fields and {"format", "time", "verdict"} <= fields.keys():
        raise row.error("this is a log of queries, which has no labels. Make cases of it: crag label LOG --out CASES")
    question = fields.get("question")
    if not isinstance(question, str) or not question.strip():
        raise row.error("the question is blank or not text. Fill it in, or remove the row")
    if (answerable := boolean(label := fields.get("answerable", ""))) is None:
        raise row.error(f"answerable is {'blank' if label == '' else quoted(label)}. Write yes or no")
    title = str(fields.get("title", ""))
    case = Case(
        id=str(fields.get("id", default_id)),
        question=question,
        answerable=answerable,
        passages=_passages(row, fields.get("passages", ()), title),
        answers=_answers(row, fields.get("answers", ())),
        web=_passages(row, fields["web"], "") if "web" in fields else None,
        recorded=_mapping(row, fields, "recorded"),
        metadata=others | _mapping(row, fields, "metadata"),
        labelled_by=_choice(row, fields, "labelled_by", ("", "model", "user")),
        sample=_choice(row, fields, "sample", ("random", "review")),
    )
    return case, "passages" in fields


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _answers(row: Row, value: Any) -> tuple[str, ...]:
    if not all(isinstance(answer, str | int | float) for answer in _several(value)):
        raise row.error(f"answers is a list of texts; got {quoted(value)}")
    return tuple(str(answer) for answer in _several(value) if str(answer).strip())


def _passages(row: Row, value: Any, title: str) -> tuple[CasePassage, ...]:
    return tuple(
        CasePassage(title, item) if isinstance(item, str) else _passage(row, item, number)
        for number, item in enumerate(_several(value), 1)
    )


def _passage(row: Row, item: Any, number: int) -> CasePassage:
    if not isinstance(item, Mapping) or not isinstance(text := item.get("text"), str):
        raise row.error(f'passage {number} has no "text"')
    spans = _several(item.get("evidence") or ())
    for span in spans:
        if [type(end) for end in _several(span)] != [int, int] or not 0 <= span[0] <= span[1] <= len(text):
            raise row.error(f"evidence of passage {number} is a list of [start, end] in its text; got {quoted(span)}")
    if not isinstance(shown := item.get("shown_to_llm") or [], list | tuple):
        shown = [shown]
    known = ("title", "text", "evidence", "metadata", "shown_to_llm")
    others = {key: value for key, value in item.items() if key not in known}
    metadata = {key: value for key, value in others.items() if value not in (None, "")}
    evidence = tuple((start, end) for start, end in spans)
    return CasePassage(
        str(item.get("title") or ""), text, evidence, metadata | _mapping(row, item, "metadata"), tuple(map(str, shown))
    )


def _mapping(row: Row, fields: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := fields.get(key) or {}, Mapping):
        raise row.error(f"{key} is a JSON object; got {quoted(value)}. In a table, rename the column")
    return dict(value)


def _choice(row: Row, fields: Mapping[str, Any], key: str, choices: tuple[str, ...]) -> str:
    if (value := str(fields.get(key) or choices[0]).strip().lower()) not in choices:
        raise row.error(f"{key} is {' or '.join(filter(None, choices))}; got {quoted(fields[key])}")
    return value
