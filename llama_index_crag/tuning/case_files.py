"""Reading cases from JSON, CSV and xlsx files as people save them, and writing them as JSON Lines.

A file is first cut into rows that know their place in it. Each row is then checked and made a `Case`.
"""

import csv
import io
import json
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import datetime, time
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, TypeVar

from llama_index.core.base.base_retriever import BaseRetriever
from pydantic import TypeAdapter, ValidationError

from llama_index_crag.errors import CragError, import_extra
from llama_index_crag.runtime.files import replacing
from llama_index_crag.text.formats import UnreadableError, csv_remedy, decode, tidy
from llama_index_crag.tuning.cases import FORMAT, Case, CasePassage

T = TypeVar("T")
CaseSource = str | os.PathLike[str] | Iterable[Case | Mapping[str, Any]]


class CaseError(CragError, ValueError):
    """Cases cannot be read. The message names the file and the line, and says what to change."""


def read_cases(source: CaseSource, *, retriever: BaseRetriever | None = None) -> list[Case]:
    """Read labelled cases from a file, or from dicts.

    A case needs `question` and `answerable`, and its `passages` unless a retriever finds them. The manual's page on
    formats lists the other columns and keys.

    Args:
        source: The path of a JSON Lines, JSON, CSV, TSV or xlsx file, or an iterable of dicts and `Case` objects.
        retriever: A retriever that finds the passages of each case that states none.

    Raises:
        CaseError: If the file or one of its rows cannot be read. The message names the file and the line.
    """
    if isinstance(source, Mapping):
        raise TypeError("Cases are a path or a list of dicts; got a single dict.")
    if isinstance(source, str | os.PathLike):
        file = str(Path(source).expanduser().absolute())
        rows = list(_rows_of(Path(source)))
        if not rows:
            raise CaseError(f"{os.fspath(source)} holds no cases.")
    else:
        file = ""
        rows = [_Row(f"case {number}", item) for number, item in enumerate(source, 1)]
    # Every row is checked before the first retrieval, which may cost money.
    cases = [_case_of(row, default_id=str(number), file=file) for number, row in enumerate(rows, 1)]
    for place, row in enumerate(rows):
        if isinstance(row.value, Case) or "passages" in row.fields:
            continue
        if retriever is None:
            raise row.error("there is no passage. Add one, or retrieve from your documents with --folder or retriever=")
        found = retriever.retrieve(cases[place].question)
        cases[place] = replace(cases[place], passages=tuple(map(CasePassage.of, found)), retrieved=True)
    return cases


def write_cases(cases: Iterable[Case], path: str | os.PathLike[str]) -> None:
    """Save cases as JSON Lines with their passages, so that later runs need to retrieve nothing.

    Args:
        cases: The cases to save.
        path: The file to write. It is replaced whole or not at all. A new file can be read only by its owner, and an
            existing one keeps its permissions.
    """
    write_lines((case.to_dict() for case in cases), path)


def write_lines(objects: Iterable[Mapping[str, Any]], path: str | os.PathLike[str]) -> None:
    """Write private JSON Lines, because they quote questions and passages, as a log with text does."""
    with replacing(Path(path), new_mode=0o600) as file:
        file.writelines(json.dumps(item, ensure_ascii=False) + "\n" for item in objects)


@dataclass(frozen=True)
class _Row:
    """A case as it was given, and the words for where it stands."""

    place: str
    value: Any

    @property
    def fields(self) -> dict[str, Any]:
        return {_key_of(name): value for name, value in self.value.items() if value is not None}

    def error(self, problem: str) -> CaseError:
        return CaseError(f"{self.place}: {problem}.")

    def validate(self, adapter: TypeAdapter[T], given: Mapping[str, Any], within: str = "") -> T:
        try:
            return adapter.validate_python(given)
        except ValidationError as error:
            first = error.errors()[0]
            raise self.error(f"{first['loc'][0]}{within}: {first['msg']}; got {_quoted(first['input'])}") from None


# From a file to its rows.

_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')
_GAP = re.compile(r"[\s,\ufeff\x1a]*")


def _rows_of(path: Path) -> Iterator[_Row]:
    name = str(path)
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise CaseError(f"Cannot read the cases in {name}: {error.strerror}.") from error
    if data.startswith(b"PK\x03\x04"):
        return _workbook_rows(name, data)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise CaseError(f"{name} is an old or password-protected workbook. Save it as plain xlsx, or as CSV.")
    try:
        text = _text_of(data)
    except UnreadableError as error:
        raise CaseError(f"Cannot read the cases in {name}: {error}.") from error
    if not text.strip():
        return iter(())
    is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _JSON.match(text)
    return _json_rows(name, text) if is_json else _delimited_rows(name, text)


def _text_of(data: bytes) -> str:
    # JSON is not tidied as other text is, because evidence is marked by character offsets.
    with suppress(UnicodeDecodeError):
        text = data.decode(json.detect_encoding(data))
        if _JSON.match(text):
            return text
    return decode(data)


_HEADER_ROWS = 50
"""The header is looked for in this many rows."""
_PASSAGE = re.compile(r"passages?_?\d{0,3}")


def _is_header(cells: Sequence[str]) -> bool:
    return {"question", "answerable"} <= set(map(_key_of, cells))


def _no_header(name: str) -> CaseError:
    return CaseError(
        f"{name}: none of the first {_HEADER_ROWS} rows is a header with the columns question and answerable. "
        "Add one; the columns answer and passage are optional."
    )


def _table_rows(lines: Iterable[tuple[str, Sequence[str]]]) -> Iterator[_Row]:
    """`lines` are places and cells. Titles above the header, blank rows and repeats of the header are passed over."""
    names: list[str] = []
    for place, raw in lines:
        cells = [cell.strip() for cell in raw]
        if _is_header(cells):
            names = cells
            keys = [key for key in map(_key_of, names) if key and not _PASSAGE.fullmatch(key)]
            if len(set(keys)) < len(keys):
                raise CaseError(f"{place}: two columns have the same name. Rename or remove one.")
        elif names and any(cells):
            if any(cells[len(names) :]):
                raise CaseError(f"{place}: there are more cells than columns. Put quotes around text with a separator.")
            yield _Row(place, _fields(names, cells))


def _fields(names: Sequence[str], cells: Sequence[str]) -> dict[str, object]:
    filled = [(name, cell) for name, cell in zip(names, cells, strict=False) if name and cell]
    fields: dict[str, object] = {name: cell for name, cell in filled if not _PASSAGE.fullmatch(_key_of(name))}
    if passages := [cell for name, cell in filled if _PASSAGE.fullmatch(_key_of(name))]:
        fields["passages"] = passages
    return fields


def _delimited_rows(name: str, text: str) -> Iterator[_Row]:
    lines = io.StringIO(text).readlines()
    opening = text[:6].lstrip('"').lower()
    declared = opening[4:5] if opening.startswith("sep=") else ""  # Excel's first line may name the separator.
    filled = [number for number, line in enumerate(lines) if line.strip(" \t\n,;")]
    for start, separator in product(filled[:_HEADER_ROWS], declared.strip('\n"') + ",;\t|"):
        with suppress(csv.Error):
            if _is_header(next(csv.reader([lines[start]], delimiter=separator, skipinitialspace=True))):
                return _table_rows(_csv_lines(name, lines, start, separator))
    raise _no_header(name)


def _csv_lines(name: str, lines: list[str], start: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    # Strict, because a quote that is never closed would otherwise swallow the rows after it.
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    place = f"{name}, line {start + 1}"
    try:
        for cells in reader:
            yield place, cells
            place = f"{name}, line {start + reader.line_num + 1}"
    except csv.Error as error:
        raise CaseError(f"{place}: the row cannot be read ({error}). To mend it, {csv_remedy(error)}.") from error


def _json_rows(name: str, text: str) -> Iterator[_Row]:
    """Each value in the file is a case, an array of cases or `{"cases": [...]}`."""
    decoder = json.JSONDecoder()
    end = 0
    line = 1
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += gap[0].count("\n")
        try:
            value, end = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            raise CaseError(f"{name}, line {line}: what starts here is not valid JSON ({error}).") from error
        if isinstance(value, dict) and "question" not in value:
            value = value.get("cases", value)
        if isinstance(value, list):
            yield from (_Row(f"{name}, case {number}", item) for number, item in enumerate(value, 1))
        else:
            yield _Row(f"{name}, line {line}", value)
        line += text.count("\n", gap.end(), end)


def _workbook_rows(name: str, data: bytes) -> Iterator[_Row]:
    openpyxl = import_extra("openpyxl", "cli")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it drops
            with closing(openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as book:
                for sheet in book.worksheets:
                    lines = _sheet_lines(name, sheet)
                    top = list(islice(lines, _HEADER_ROWS))
                    if sheet.sheet_state == "visible" and any(_is_header(cells) for _, cells in top):
                        return iter(list(_table_rows(chain(top, lines))))
    except CaseError:
        raise
    except Exception as error:
        raise CaseError(f"{name} is not a readable xlsx workbook ({error}). Save it as xlsx or CSV.") from error
    raise _no_header(name)


def _sheet_lines(name: str, sheet: Any) -> Iterator[tuple[str, list[str]]]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
    width = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = [*map(_cell_text, values)]
        # A note beside the table cannot be a split cell, as it could in CSV.
        width = len(cells) if _is_header(cells) else width
        yield f"{name}, sheet {sheet.title}, row {number}", cells[: width or None]


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return "" if value is None else tidy(str(value).replace("_x000D_", ""))


# From a row to a case.

_ALIASES = {"questions": "question", "answer": "answers", "passage": "passages", "labeled_by": "labelled_by"}
_KEYS = {"id", "question", "answerable", "passages", "answers", "web", "recorded", "metadata", "labelled_by", "sample"}
_YES = (
    "true t yes y answerable ✓ ✔ ✅ ☑ wahr ja j vrai oui verdadero sí si vero sì verdadeiro sim waar sant sann sand "
    "tosi kyllä prawda tak pravda igaz igen doğru evet da истина да так αληθές ναι はい 是 예 네 نعم"
)
_NO = (
    "false f no n unanswerable ✗ ✘ ❌ falsch nein faux non falso não nao onwaar nee falskt falsk usann nej nei "
    "epätosi ei fałsz nie nepravda ne hamis nem yanlış yanliş hayır hayir ложь нет ні "
    "ψευδές όχι いいえ 否 아니요 لا"
)
_WORDS = {word.casefold(): value for words, value in ((_YES, True), (_NO, False)) for word in words.split()}
_NUMBER = re.compile(r"([01])([.,]0+)?")
_PASSAGE_KEYS = ("title", "text", "evidence", "metadata", "shown_to_llm")
_CASE_JSON = TypeAdapter(Case)
_PASSAGE_JSON = TypeAdapter(CasePassage)


def _case_of(row: _Row, default_id: str, file: str) -> Case:
    """Unknown fields become metadata."""
    if isinstance(row.value, Case):
        return row.value
    if not isinstance(row.value, Mapping):
        raise row.error(f"a case is an object with question and answerable; got {_quoted(row.value)}")
    fields = row.fields
    others = {str(name): value for name, value in row.value.items() if _key_of(name) not in _KEYS}
    # In a table, "format" is a column of the user's own, and its cells are text.
    if isinstance(others.get("format"), int) and others.pop("format") != FORMAT:
        raise row.error(f"the case has format {fields['format']}, not {FORMAT}. Upgrade llama-index-crag")
    if "answerable" not in fields and {"format", "time", "verdict"} <= fields.keys():
        raise row.error("this is a log of queries, which has no labels. Make cases of it: crag label LOG --out CASES")
    if not str(fields.get("question", "")).strip():
        raise row.error("the question is blank. Fill it in, or remove the row")
    label = fields.get("answerable", "")
    if _yes_or_no(label) is None:
        raise row.error(f"answerable is {'blank' if label == '' else _quoted(label)}. Write yes or no")
    answers = [str(each) if isinstance(each, int | float) else each for each in _as_list(fields.get("answers", ()))]
    given = {
        "id": str(fields.get("id", default_id)),
        "question": fields["question"],
        "answerable": _yes_or_no(label),
        "passages": _passages_of(row, fields.get("passages", ()), title=str(fields.get("title", ""))),
        "answers": [answer for answer in answers if str(answer).strip()],
        "web": _passages_of(row, fields["web"], title="") if "web" in fields else None,
        **{key: fields[key] for key in ("recorded", "metadata") if fields.get(key)},
        **{key: str(fields[key]).strip().lower() for key in ("labelled_by", "sample") if fields.get(key)},
    }
    case = row.validate(_CASE_JSON, given)
    return replace(case, metadata={**others, **case.metadata}, file=file)


def _passages_of(row: _Row, value: Any, title: str) -> list[CasePassage]:
    return [
        CasePassage(title, item) if isinstance(item, str) else _passage_of(row, item, number)
        for number, item in enumerate(_as_list(value), 1)
    ]


def _passage_of(row: _Row, item: Any, number: int) -> CasePassage:
    if not isinstance(item, Mapping) or not isinstance(item.get("text"), str):
        raise row.error(f'passage {number} has no "text"')
    given = {key: item[key] for key in _PASSAGE_KEYS if item.get(key)}
    given["title"] = str(given.get("title", ""))
    given["shown_to_llm"] = [str(key) for key in _as_list(given.get("shown_to_llm", ()))]
    passage = row.validate(_PASSAGE_JSON, given, within=f" of passage {number}")
    if not all(0 <= start <= end <= len(passage.text) for start, end in passage.evidence):
        raise row.error(f"evidence of passage {number} is a list of [start, end] within its text")
    others = {key: value for key, value in item.items() if key not in _PASSAGE_KEYS and value not in (None, "")}
    return replace(passage, metadata={**others, **passage.metadata})


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _key_of(name: object) -> str:
    """A column's name, whatever its case, spacing and closing punctuation."""
    key = "_".join(str(name).casefold().strip().rstrip("?:*").replace("-", " ").split())
    return _ALIASES.get(key, key)


def _yes_or_no(value: object) -> bool | None:
    """Yes or no in many languages. It is None for a blank, and for anything that is not clearly one or the other."""
    word = unicodedata.normalize("NFKC", str(value)).casefold().strip().strip("'=().\ufe0f")
    if number := _NUMBER.fullmatch(word):
        return number[1] == "1"
    return _WORDS.get(word)


def _quoted(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 50 else text[:50] + "…"
