"""Reading logs of records."""

import gzip
import io
import json
import os
import zlib
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from llama_index_crag.monitoring.record import FORMAT, Record

PathLike = str | os.PathLike[str]

_GZIP = b"\x1f\x8b"
_START = '{"format":'
_PATIENCE = 1000
"""Foreign lines that may open a log, as when it was cut out of an application's output."""


class LogReader(Iterator[Record]):
    """The records of some files, one at a time. `skipped` counts the torn or foreign lines met so far."""

    def __init__(self, paths: Iterable[PathLike]) -> None:
        self.paths = [Path(path).expanduser() for path in paths]
        self.skipped = 0
        for path in self.paths:
            if not path.exists():
                raise FileNotFoundError(f"There is no log at {path}. Write one with monitor= or crag ask --log.")
            if path.is_dir():
                raise ValueError(f"{path} is a folder. Name the log files in it.")
        self._records = (record for path in self.paths for record in self._read(path))

    def __next__(self) -> Record:
        return next(self._records)

    def _read(self, path: Path) -> Iterator[Record]:
        foreign, ours = 0, False
        for number, line in enumerate(self._lines(path), 1):
            if not (line := line.strip("\ufeff\0 \t\r\n")):
                continue
            value = _parsed(line)
            version = value.get("format") if isinstance(value, dict) else None
            if type(version) is int and version > FORMAT:
                raise ValueError(
                    f"{path}, line {number}: the record has format {version}, and this release reads up to {FORMAT}. "
                    "Upgrade llama-index-crag."
                )
            if version == FORMAT and isinstance(value.get("time"), str) and "verdict" in value:
                ours = True
                yield value
                continue
            self.skipped += 1
            foreign += 1
            ours = ours or (value is None and _START.startswith(line[: len(_START)]) and line != "{")
            if foreign > _PATIENCE and not ours:
                break
        if foreign and not ours:
            raise ValueError(f"{path} is not a log of queries. Write one with monitor= or crag ask --log.")

    def _lines(self, path: Path) -> Iterator[str]:
        with path.open("rb") as file:
            try:
                data: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP else file
                encoding = "utf-16" if data.peek(2)[:2] in (BOM_UTF16_LE, BOM_UTF16_BE) else "utf-8"
                with io.TextIOWrapper(data, encoding=encoding, errors="replace") as lines:
                    yield from lines
            except EOFError:  # An archive that was cut short.
                self.skipped += 1
            except (gzip.BadGzipFile, zlib.error) as error:
                raise ValueError(f"{path} is a damaged gzip file ({error}). Restore it, or leave it out.") from error


def read_log(path: PathLike | Iterable[PathLike], *more: PathLike) -> LogReader:
    """Stream the records of one or more JSON Lines files, plain or gzipped, in the order given."""
    return LogReader([*([path] if isinstance(path, str | os.PathLike) else path), *more])


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
