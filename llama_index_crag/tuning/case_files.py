"""Reading cases from JSON, CSV and xlsx files as people save them, and writing them as JSON Lines."""

import csv
import io
import json
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, time
from itertools import product
from pathlib import Path
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever
from pydantic import TypeAdapter, ValidationError

from llama_index_crag.errors import CragError, import_extra
from llama_index_crag.runtime.files import replacing
from llama_index_crag.text.formats import UnreadableError, csv_remedy, decode, tidy
from llama_index_crag.tuning.cases import FORMAT, Case, CasePassage

CaseSource = str | os.PathLike[str] | Iterable[Case | Mapping[str, Any]]
_Row = tuple[str, Any]
"""Where something stands, in words for an error, and what stands there."""

_HEADER_ROWS = 50
_NO_HEADER = f"none of the first {_HEADER_ROWS} rows is a header with the columns question and answerable. Add one."
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_PASSAGE = re.compile(r"passages?_?\d{0,3}")
_ALIASES = {"questions": "question", "answer": "answers", "passage": "passages", "labeled_by": "labelled_by"}
_KEYS = {"id", "question", "answerable", "passages", "answers", "web", "recorded", "metadata", "labelled_by", "sample"}
_PASSAGE_KEYS = ("title", "text", "evidence", "metadata", "shown_to_llm")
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
_CASE_FIELDS = TypeAdapter(Case)
_PASSAGE_FIELDS = TypeAdapter(CasePassage)


class CaseError(CragError, ValueError):
    """Cases cannot be read. The message names the file and the line, and says what to change."""


def read_cases(source: CaseSource, *, retriever: BaseRetriever | None = None) -> list[Case]:
    """Read labelled cases, in the layouts that the manual's page on formats lists. A bad row raises `CaseError`.

    Args:
        source: The path of a JSON Lines, JSON, CSV, TSV or xlsx file, or an iterable of dicts and `Case` objects.
        retriever: A retriever that finds the passages of each case that states none.
    """
    if isinstance(source, str | os.PathLike):
        file = str(Path(source).expanduser().absolute())
        rows = list(_file_rows(Path(source)))
        if not rows:
            raise CaseError(f"{source} holds no cases.")
    else:
        file = ""
        rows = [(f"case {number}", item) for number, item in enumerate(source, 1)]
    cases = []
    for number, (place, row) in enumerate(rows, 1):
        try:
            cases.append(row if isinstance(row, Case) else _case_of(row, str(number), file, retriever is not None))
        except ValidationError as error:
            first = error.errors()[0]
            raise CaseError(f"{place}: {first['loc'][0]}: {first['msg']}; got {first['input']!r:.50}.") from None
        except ValueError as error:
            raise CaseError(f"{place}: {error}.") from None
    # Retrieval may cost money, so it waits until every row is checked.
    for at, case in enumerate(cases):
        if retriever is not None and case.retrieved and not case.passages:
            cases[at] = replace(case, passages=tuple(map(CasePassage.of, retriever.retrieve(case.question))))
    return cases


def write_cases(cases: Iterable[Case], path: str | os.PathLike[str]) -> None:
    """Save cases with their passages as JSON Lines. A new file can be read only by its owner."""
    write_lines((case.to_dict() for case in cases), path)


def write_lines(objects: Iterable[Mapping[str, Any]], path: str | os.PathLike[str]) -> None:
    with replacing(Path(path), new_mode=0o600) as file:
        file.writelines(json.dumps(item, ensure_ascii=False) + "\n" for item in objects)


def _file_rows(path: Path) -> Iterable[_Row]:
    try:
        data = path.expanduser().read_bytes()
        if data.startswith(b"PK\x03\x04"):
            return _table_rows(_workbook_cells(path, data))
        text = _text_of(data)
    except (OSError, UnreadableError) as error:
        raise CaseError(f"Cannot read the cases in {path}: {error}.") from error
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _JSON.match(text):
        return _json_rows(path, text)
    return _table_rows(_csv_cells(path, text))


def _text_of(data: bytes) -> str:
    # JSON is not tidied as other text is, because evidence is marked by character offsets.
    with suppress(UnicodeDecodeError):
        text = data.decode(json.detect_encoding(data))
        if _JSON.match(text):
            return text
    return decode(data)


def _json_rows(path: Path, text: str) -> Iterator[_Row]:
    """Each value in the file is a case, an array of cases or `{"cases": [...]}`."""
    decoder = json.JSONDecoder()
    end = 0
    line = 1
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        line += gap[0].count("\n")
        try:
            value, end = decoder.raw_decode(text, gap.end())
        except ValueError as error:
            raise CaseError(f"{path}, line {line}: what starts here is not valid JSON ({error}).") from error
        if isinstance(value, dict) and "question" not in value:
            value = value.get("cases", value)
        if isinstance(value, list):
            yield from ((f"{path}, case {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", gap.end(), end)


def _csv_cells(path: Path, text: str) -> Iterator[_Row]:
    """The cells of each row, from the header on."""
    lines = io.StringIO(text).readlines()
    opening = text[:6].lstrip('"').lower()
    declared = opening[4:5].strip('\n"') if opening.startswith("sep=") else ""  # Excel may name the separator.
    filled = [number for number, line in enumerate(lines) if line.strip(" \t\n,;")]
    for start, separator in product(filled[:_HEADER_ROWS], declared + ",;\t|"):
        header = next(csv.reader([lines[start][: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True))
        if _is_header(header):
            break
    else:
        raise CaseError(f"{path}: {_NO_HEADER}")
    label_column = [_key_of(name) for name in header].index("answerable")
    # Strict, because a quote that is never closed would otherwise swallow the rows after it.
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    first = start
    try:
        for cells in reader:
            end = start + reader.line_num
            if _reads_as_several_rows(lines[first:end], separator, label_column):
                raise CaseError(
                    f"{path}, line {first + 1}: a quote opens here and closes on line {end}, which joins several rows. "
                    "Remove the stray quotes, or double them inside a quoted cell. If it is one cell, save as xlsx."
                )
            yield f"{path}, line {first + 1}", cells
            first = end
    except csv.Error as error:
        problem = f"the row cannot be read ({error}). To mend it, {csv_remedy(error)}"
        raise CaseError(f"{path}, line {first + 1}: {problem}.") from error


def _reads_as_several_rows(lines: Sequence[str], separator: str, label_column: int) -> bool:
    """Whether most lines of one row have a label of their own, as when two stray quotes enclose other rows."""
    filled = [line for line in lines if line.strip(separator + " \n")]
    labels = []
    for line in filled:
        for cells in (line.replace('"', "").split(separator), next(csv.reader([line], delimiter=separator))):
            cell = cells[label_column] if len(cells) > max(label_column, 1) else ""
            if _yes_or_no(cell) is not None or _key_of(cell) == "answerable":
                labels.append(cell)
                break
    # In prose such as "Well, no, it is not", a space follows the comma. That counts only if the row's label has one.
    alike = [label for label in labels if labels[0].startswith(" ") or not label.startswith(" ")]
    return len(alike) > max(len(filled) / 2, 1)


def _workbook_cells(path: Path, data: bytes) -> list[_Row]:
    """The cells of each row, from the header on, in the first visible sheet that has one."""
    openpyxl = import_extra("openpyxl", "cli")
    sheets = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # It warns of the styles and extensions that it drops.
            for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
                if sheet.sheet_state == "visible":
                    sheets[sheet.title] = [list(map(_cell_text, values)) for values in sheet.values]
    except Exception as error:
        raise CaseError(f"{path} is not a readable xlsx workbook ({error}). Save it as xlsx or CSV.") from error
    for title, rows in sheets.items():
        for start, header in enumerate(rows[:_HEADER_ROWS]):
            if _is_header(header):
                # A note beside the table cannot be a split cell, as it could in CSV.
                numbered = enumerate(rows[start:], start + 1)
                return [(f"{path}, sheet {title}, row {number}", cells[: len(header)]) for number, cells in numbered]
    raise CaseError(f"{path}: {_NO_HEADER}")


def _cell_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return "" if value is None else tidy(str(value).replace("_x000D_", ""))


def _is_header(cells: Sequence[str]) -> bool:
    return {"question", "answerable"} <= set(map(_key_of, cells))


def _table_rows(lines: Iterable[_Row]) -> Iterator[_Row]:
    """The fields of each row under the header, with all its passages in one list."""
    (place, names), *rows = [(place, [cell.strip() for cell in cells]) for place, cells in lines]
    keys = [key for key in map(_key_of, names) if key and not _PASSAGE.fullmatch(key)]
    if len(set(keys)) < len(keys):
        raise CaseError(f"{place}: two columns have the same name. Rename or remove one.")
    for place, cells in rows:
        if any(cells[len(names) :]):
            raise CaseError(f"{place}: there are more cells than columns. Put quotes around text with a separator.")
        fields: dict[str, Any] = {}
        for name, cell in zip(names, cells, strict=False):
            if cell and _PASSAGE.fullmatch(_key_of(name)):
                fields.setdefault("passages", []).append(cell)
            elif cell and name:
                fields[name] = cell
        if any(cells) and cells != names:
            yield place, fields


def _case_of(row: Any, default_id: str, file: str, can_retrieve: bool) -> Case:
    """Unknown fields become metadata. A case that states no passages is marked as `retrieved`, and has none yet."""
    if not isinstance(row, Mapping):
        raise ValueError(f"a case is an object with question and answerable; got {row!r:.50}")
    fields = {_key_of(name): value for name, value in row.items() if value is not None}
    others = {str(name): value for name, value in row.items() if _key_of(name) not in _KEYS}
    # In a table, "format" is a column of the user's own, and its cells are text.
    if isinstance(others.get("format"), int) and others.pop("format") != FORMAT:
        raise ValueError(f"the case has format {fields['format']}, not {FORMAT}. Upgrade llama-index-crag")
    if "answerable" not in fields and {"format", "time", "verdict"} <= fields.keys():
        raise ValueError("this is a log of queries, which has no labels. Make cases of it: crag label LOG --out CASES")
    if not str(fields.get("question", "")).strip():
        raise ValueError("the question is blank. Fill it in, or remove the row")
    label = fields.get("answerable", "")
    if _yes_or_no(label) is None:
        raise ValueError(f"answerable is {'blank' if label == '' else repr(label)[:50]}. Write yes or no")
    if "passages" not in fields and not can_retrieve:
        raise ValueError("there is no passage. Add one, or retrieve from your documents with --folder or retriever=")
    answers = [str(each) if isinstance(each, int | float) else each for each in _as_list(fields.get("answers", ()))]
    title = str(fields.get("title", ""))
    given = {
        "id": str(fields.get("id", default_id)),
        "question": fields["question"],
        "answerable": _yes_or_no(label),
        "passages": [_passage_of(item, title) for item in _as_list(fields.get("passages", ()))],
        "answers": [answer for answer in answers if str(answer).strip()],
        "web": [_passage_of(item, "") for item in _as_list(fields["web"])] if "web" in fields else None,
        **{key: fields[key] for key in ("recorded", "metadata") if fields.get(key)},
        **{key: str(fields[key]).strip().lower() for key in ("labelled_by", "sample") if fields.get(key)},
    }
    case = _CASE_FIELDS.validate_python(given)
    return replace(case, metadata={**others, **case.metadata}, file=file, retrieved="passages" not in fields)


def _passage_of(item: Any, title: str) -> CasePassage:
    if isinstance(item, str):
        return CasePassage(title, item)
    if not isinstance(item, Mapping) or not isinstance(item.get("text"), str):
        raise ValueError('a passage has no "text"')
    given = {key: item[key] for key in _PASSAGE_KEYS if item.get(key)}
    passage = _PASSAGE_FIELDS.validate_python(given | {"title": str(given.get("title", ""))})
    if not all(0 <= start <= end <= len(passage.text) for start, end in passage.evidence):
        raise ValueError("evidence is a list of [start, end] within its passage's text")
    others = {key: value for key, value in item.items() if key not in _PASSAGE_KEYS and value not in (None, "")}
    return replace(passage, metadata={**others, **passage.metadata})


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _key_of(name: object) -> str:
    """A column's name, whatever its case, spacing and closing punctuation."""
    key = "_".join(str(name).casefold().strip().rstrip("?:*").replace("-", " ").split())
    return _ALIASES.get(key, key)


def _yes_or_no(value: object) -> bool | None:
    word = unicodedata.normalize("NFKC", str(value)).casefold().strip().strip("'=().\ufe0f")
    if number := _NUMBER.fullmatch(word):
        return number[1] == "1"
    return _WORDS.get(word)
