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
from itertools import chain, islice
from pathlib import Path
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever

from llama_index_crag.errors import CragError, import_extra
from llama_index_crag.runtime.files import replacing
from llama_index_crag.text.formats import UnreadableError, csv_remedy, decode, tidy
from llama_index_crag.tuning.cases import FORMAT, Case, CasePassage

CaseSource = str | os.PathLike[str] | Iterable[Case | Mapping[str, Any]]


class CaseError(CragError, ValueError):
    """Cases cannot be read. The message names the file and the line, and says what to change."""


def read_cases(source: CaseSource, *, retriever: BaseRetriever | None = None) -> list[Case]:
    """Read labelled cases from a file, or from dicts.

    Args:
        source: The path of a JSON Lines, JSON, CSV, TSV or xlsx file, or an iterable of dicts and `Case` objects.
        retriever: A retriever that finds the passages of each case that states none. It is asked only once every row
            has been checked. Without it, such a case is an error.

    Raises:
        CaseError: If the file or one of its rows cannot be read. The message names the file and the line.

    **Tables.** Each row is one case, even if it repeats a question.

    | Column | Holds |
    |---|---|
    | `question` | The question. It is required |
    | `answerable` | yes or no, true or false, y or n, 1 or 0, or such a word in another language. It is required |
    | `answer` | An accepted short answer |
    | `passage`, or `passage 1`, `passage 2`, ... | The passages. A row without any needs `retriever` |
    | `id` | The case's name. By default it is the case's number |
    | `title` | The title of its passages |
    | any other | The case's metadata |

    - The header may be in any of the first 50 rows, in any letter case. Blank rows are skipped, and a cell may have
      several lines.
    - CSV may be UTF-8 or UTF-16, with or without a byte order mark, and Windows code pages are guessed. Cells are
      separated by commas, semicolons, tabs or bars, or as Excel's `sep=` line says. A cell holds at most 131,072
      characters.
    - Stray quotes that would join several rows into one case are an error. So is a real cell whose lines mostly read as
      labelled rows, because CSV cannot tell the two apart. Save such a table as xlsx.
    - Of an xlsx workbook, the first visible sheet with a header is read, and a formula gives its saved value. This
      needs the `cli` extra.

    **JSON** holds one object on each line, an array of objects, or `{"cases": [...]}`. The keys are the fields of
    `Case`, of which only `question` and `answerable` are required, and `"format": 1`. Any other key becomes metadata.
    Each entry of `passages` and `web` is a text, or an object with `text` and optionally `title`, `url`, `evidence`,
    `metadata` and `shown_to_llm`, as in `CasePassage`.
    """
    if isinstance(source, str | os.PathLike):
        rows = list(_rows_of(Path(source)))
        if not rows:
            raise CaseError(f"{os.fspath(source)} holds no cases.")
    elif isinstance(source, Mapping):
        raise TypeError("Cases are a path or a list of dicts; got a single dict.")
    else:
        rows = [_Row(f"case {number}", item) for number, item in enumerate(source, 1)]
    checked = []
    for number, row in enumerate(rows, 1):
        case, complete = (row.value, True) if isinstance(row.value, Case) else _case_of(row, str(number))
        if not complete and retriever is None:
            raise row.error("there is no passage. Add one, or retrieve from your documents with --folder or retriever=")
        if isinstance(source, str | os.PathLike):
            case = replace(case, file=str(Path(source).expanduser().absolute()))
        checked.append((case, complete))
    return [
        case
        if complete or retriever is None
        else replace(case, passages=tuple(map(CasePassage.of, retriever.retrieve(case.question))), retrieved=True)
        for case, complete in checked
    ]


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
    replace_file(Path(path), (json.dumps(item, ensure_ascii=False) for item in objects), new_mode=0o600)


def replace_file(path: Path, lines: Iterable[str], *, new_mode: int) -> None:
    """Write the file whole or not at all. A file that exists keeps its permissions, and a new one gets `new_mode`."""
    with replacing(path, new_mode=new_mode) as file:
        file.writelines(line + "\n" for line in lines)


@dataclass(frozen=True)
class _Row:
    """A case as it was given, and the words for where it stands."""

    place: str
    value: Any

    def error(self, problem: str) -> CaseError:
        return CaseError(f"{self.place}: {problem}.")


# From a file to its rows.

_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')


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
    # JSON is not tidied, because evidence is marked by character offsets.
    with suppress(UnicodeDecodeError):
        if _JSON.match(text := data.decode(json.detect_encoding(data))):
            return _json_rows(name, text)
    try:
        text = decode(data)
    except UnreadableError as error:
        raise CaseError(f"Cannot read the cases in {name}: {error}.") from error
    if not text.strip():
        return iter(())
    named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    return _json_rows(name, text) if named_json or _JSON.match(text) else _delimited_rows(name, text)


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


_DECLARED = re.compile(r'"?sep=([^\n"])', re.IGNORECASE)
_BLANK = re.compile(r"[\s,;]*")


def _delimited_rows(name: str, text: str) -> Iterator[_Row]:
    declared = _DECLARED.match(text)
    lines = io.StringIO(text).readlines()
    filled = [number for number, line in enumerate(lines) if not _BLANK.fullmatch(line)]
    for start in filled[:_HEADER_ROWS]:
        for separator in (declared[1] if declared else "") + ",;\t|":
            with suppress(csv.Error):
                if _is_header(next(csv.reader([lines[start]], delimiter=separator, skipinitialspace=True))):
                    return _table_rows(_csv_lines(name, lines, start, separator))
    raise _no_header(name)


def _csv_lines(name: str, lines: list[str], start: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    # Strict, because a quote that is never closed would otherwise swallow the rows after it.
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    header = next(csv.reader([lines[start]], delimiter=separator, skipinitialspace=True))
    while True:
        first = start + reader.line_num
        place = f"{name}, line {first + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise CaseError(f"{place}: the row cannot be read ({error}). To mend it, {csv_remedy(error)}.") from error
        last = start + reader.line_num
        header = cells if _is_header(cells) else header
        if last > first + 1 and _reads_as_several_rows(lines[first:last], separator, header):
            raise CaseError(
                f"{place}: a quote opens here and closes on line {last}, which would make one row of several. Remove "
                "the stray quotes, or double them inside a quoted cell. If it is one cell, save the table as xlsx."
            )
        yield place, cells


def _reads_as_several_rows(lines: Sequence[str], separator: str, header: Sequence[str]) -> bool:
    """Whether the first line of one row, and at least half of the others, each have a label in the label's column.

    The column's name counts as a label, since a stray quote may open in the header.
    """
    column = [*map(_key_of, header)].index("answerable")

    def is_label(cell: str) -> bool:
        return _yes_or_no(cell) is not None or _key_of(cell) == "answerable"

    def label_of(line: str) -> str:
        as_quoted = next(csv.reader([line], delimiter=separator))
        found = (cells[column] for cells in (as_quoted, line.split(separator)) if len(cells) > max(column, 1))
        return next((cell for cell in found if is_label(cell.strip().strip('"'))), "")

    own, *others = (label_of(line) for line in lines if not _BLANK.fullmatch(line))
    # In prose such as "Well, no, it is not", a space follows the comma. That counts only where the rows have one too.
    labels = [label for label in others if label and (own.startswith(" ") or not label.startswith(" "))]
    return bool(own and labels) and 2 * len(labels) >= len(others)


_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_OPENING = re.compile(r'\s*(\{\s*"cases"\s*:\s*)?\[')
_CLOSING = re.compile(r"\]\s*\}?\s*\Z")


def _json_rows(name: str, text: str) -> Iterator[_Row]:
    """Reads one value at a time, so that each is known by the line on which it starts."""
    decoder = json.JSONDecoder()
    opening = _OPENING.match(text)
    at, counted, line = opening.end() if opening else 0, 0, 1
    while (gap := _GAP.match(text, at)) and (at := gap.end()) < len(text):
        if opening and _CLOSING.match(text, at):
            return
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise CaseError(f"{name}, line {line}: the case that starts here is not valid JSON ({error}).") from error
        if isinstance(value, dict) and "question" not in value and isinstance(value.get("cases"), list):
            yield from (_Row(f"{name}, case {number}", item) for number, item in enumerate(value["cases"], 1))
        else:
            yield _Row(f"{name}, line {line}", value)
    if opening:
        raise CaseError(f"{name}, line {line}: the array is never closed. Was the file cut short?")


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


def _case_of(row: _Row, default_id: str) -> tuple[Case, bool]:
    """The case, and whether the row states its passages. Unknown fields become metadata."""
    if not isinstance(row.value, Mapping):
        raise row.error(f"a case is an object with question and answerable; got {_quoted(row.value)}")
    fields = {_key_of(name): value for name, value in row.value.items() if value is not None}
    others = {str(name): value for name, value in row.value.items() if _key_of(name) not in _KEYS}
    # In a table, "format" is a column of the user's own, and its cells are text.
    if isinstance(others.get("format"), int) and (version := others.pop("format")) != FORMAT:
        raise row.error(f"the case has format {version}, and this version reads {FORMAT}. Upgrade llama-index-crag")
    if "answerable" not in fields and {"format", "time", "verdict"} <= fields.keys():
        raise row.error("this is a log of queries, which has no labels. Make cases of it: crag label LOG --out CASES")
    question = fields.get("question")
    if not isinstance(question, str) or not question.strip():
        raise row.error("the question is blank or not text. Fill it in, or remove the row")
    if (answerable := _yes_or_no(label := fields.get("answerable", ""))) is None:
        raise row.error(f"answerable is {'blank' if label == '' else _quoted(label)}. Write yes or no")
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


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _answers(row: _Row, value: Any) -> tuple[str, ...]:
    if not all(isinstance(answer, str | int | float) for answer in _as_list(value)):
        raise row.error(f"answers is a list of texts; got {_quoted(value)}")
    return tuple(str(answer) for answer in _as_list(value) if str(answer).strip())


def _passages(row: _Row, value: Any, title: str) -> tuple[CasePassage, ...]:
    return tuple(
        CasePassage(title, item) if isinstance(item, str) else _passage(row, item, number)
        for number, item in enumerate(_as_list(value), 1)
    )


def _passage(row: _Row, item: Any, number: int) -> CasePassage:
    if not isinstance(item, Mapping) or not isinstance(text := item.get("text"), str):
        raise row.error(f'passage {number} has no "text"')
    spans = _as_list(item.get("evidence") or ())
    for span in spans:
        if [type(end) for end in _as_list(span)] != [int, int] or not 0 <= span[0] <= span[1] <= len(text):
            raise row.error(f"evidence of passage {number} is a list of [start, end] in its text; got {_quoted(span)}")
    if not isinstance(shown := item.get("shown_to_llm") or [], list | tuple):
        shown = [shown]
    known = ("title", "text", "evidence", "metadata", "shown_to_llm")
    others = {key: value for key, value in item.items() if key not in known}
    metadata = {key: value for key, value in others.items() if value not in (None, "")}
    evidence = tuple((start, end) for start, end in spans)
    return CasePassage(
        str(item.get("title") or ""), text, evidence, metadata | _mapping(row, item, "metadata"), tuple(map(str, shown))
    )


def _mapping(row: _Row, fields: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := fields.get(key) or {}, Mapping):
        raise row.error(f"{key} is a JSON object; got {_quoted(value)}. In a table, rename the column")
    return dict(value)


def _choice(row: _Row, fields: Mapping[str, Any], key: str, choices: tuple[str, ...]) -> str:
    if (value := str(fields.get(key) or choices[0]).strip().lower()) not in choices:
        raise row.error(f"{key} is {' or '.join(filter(None, choices))}; got {_quoted(fields[key])}")
    return value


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
