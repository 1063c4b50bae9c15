"""Reading and writing cases."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from llama_index.core.base.base_retriever import BaseRetriever

from llama_index_crag.tuning.case import Case, CasePassage
from llama_index_crag.tuning.readers import rows_of
from llama_index_crag.tuning.readers.fields import case_of
from llama_index_crag.tuning.readers.rows import CaseError, Row

__all__ = ["Case", "CaseError", "CasePassage", "CaseSource", "read_cases", "write_cases", "write_lines"]

CaseSource = str | os.PathLike[str] | Iterable[Case | Mapping[str, Any]]


def read_cases(source: CaseSource, *, retriever: BaseRetriever | None = None) -> list[Case]:
    """The cases of a JSON Lines, JSON, CSV, TSV or xlsx file, or of an iterable of dicts and cases.

    A case that states no passages gets them from `retriever`, once every row has been checked. A case without an id
    gets its number. A bad row raises `CaseError`, which names its file and line.
    """
    if isinstance(source, str | os.PathLike):
        rows = list(rows_of(Path(source)))
        if not rows:
            raise CaseError(f"{os.fspath(source)} holds no cases.")
    elif isinstance(source, Mapping):
        raise TypeError("Cases are a path or a list of dicts; got a single dict.")
    else:
        rows = [Row(f"case {number}", item) for number, item in enumerate(source, 1)]
    checked = []
    for number, row in enumerate(rows, 1):
        case, complete = (row.value, True) if isinstance(row.value, Case) else case_of(row, str(number))
        if not complete and retriever is None:
            raise row.error("there is no passage. Add one, or retrieve from your documents with --folder or retriever=")
        checked.append((case, complete))
    return [
        case
        if complete or retriever is None
        else replace(case, passages=tuple(map(CasePassage.of, retriever.retrieve(case.question))))
        for case, complete in checked
    ]


def write_cases(cases: Iterable[Case], path: str | os.PathLike[str]) -> None:
    """Save as JSON Lines. The file is replaced whole or not at all; a new one can be read only by its owner."""
    write_lines((case.to_dict() for case in cases), path)


def write_lines(objects: Iterable[Mapping[str, Any]], path: str | os.PathLike[str]) -> None:
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        draft.touch(0o600)  # Cases quote questions and passages, as a log with text does.
        # Half of a surrogate pair becomes a JSON escape.
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            file.writelines(json.dumps(item, ensure_ascii=False) + "\n" for item in objects)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
