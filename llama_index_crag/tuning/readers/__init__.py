"""The rows of a file of cases. Its format is told by its content, since files get renamed."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llama_index_crag.corpus.content import UnreadableError
from llama_index_crag.corpus.decoding import decode
from llama_index_crag.extras import require
from llama_index_crag.tuning.readers.delimited import delimited_rows
from llama_index_crag.tuning.readers.objects import json_rows
from llama_index_crag.tuning.readers.rows import CaseError, Row
from llama_index_crag.tuning.readers.workbook import workbook_rows

_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')


def rows_of(path: Path) -> Iterator[Row]:
    name = str(path)
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise CaseError(f"Cannot read the cases in {name}: {error.strerror}.") from error
    if data.startswith(b"PK\x03\x04"):
        return workbook_rows(name, data)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise CaseError(f"{name} is an old or password-protected workbook. Save it as plain xlsx, or as CSV.")
    # JSON is not tidied, because evidence is marked by character offsets.
    with suppress(UnicodeDecodeError):
        if _JSON.match(text := data.decode(json.detect_encoding(data))):
            return json_rows(name, text)
    text = _decoded(name, data)
    if not text.strip():
        return iter(())
    named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    return json_rows(name, text) if named_json or _JSON.match(text) else delimited_rows(name, text)


def _decoded(name: str, data: bytes) -> str:
    try:
        return decode(data)
    except UnreadableError as error:
        raise CaseError(f"Cannot read the cases in {name}: {error}.") from error
    except ModuleNotFoundError:
        require("charset_normalizer", "cli")
        raise
