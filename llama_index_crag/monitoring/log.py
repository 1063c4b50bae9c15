"""Log files: appending records as JSON Lines, and reading them back. Nothing here loads LlamaIndex."""

import gzip
import io
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

FORMAT = 1
Record = dict[str, Any]
PathLike = str | os.PathLike[str]

_GZIP = b"\x1f\x8b"


class JsonLines:
    """A monitor's sink that appends each record to a file, as one line of JSON. `Monitor(path)` makes one for you.

    The file is opened for each record, so it can be rotated at any time. Processes may share it on a local POSIX file
    system. On Windows or NFS, give each process its own.

    Args:
        path: The log file, which is plain text. It is created with any missing folders, and only its owner can read it.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        if self.path.suffix == ".gz":
            raise ValueError(f"A log is written as plain text, so {path} would mislead. Compress it once rotated.")
        self._last_write_was_whole = False

    def __repr__(self) -> str:
        return f"JsonLines({str(self.path)!r})"

    def __call__(self, record: Record) -> None:
        """Append one record, and raise `OSError` if it cannot be written."""
        line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        with self._open() as file:
            # A crash or a full disk may have left half a line. Looking every time would race with other writers.
            if not self._last_write_was_whole and os.fstat(file.fileno()).st_size:
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    line = b"\n" + line
            self._last_write_was_whole = file.write(line) == len(line)
            if not self._last_write_was_whole:
                raise OSError("only a part of the record was written; the disk may be full")

    def check(self) -> None:
        """Create the file now if it is missing, and raise `OSError` if it cannot be written."""
        self._open().close()

    def _open(self) -> io.FileIO:
        """Unbuffered, so that a record is one append, which the system keeps whole."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        return io.FileIO(self.path, "a+", opener=partial(os.open, mode=0o600))


class LogReader(Iterator[Record]):
    """An iterator over the records of some log files, as `read_log` returns it.

    Attributes:
        paths: The files, in the order in which they are read.
        skipped: How many lines so far were damaged, or held no record.
    """

    def __init__(self, paths: Iterable[PathLike]) -> None:
        self.paths = [Path(path).expanduser() for path in paths]
        self.skipped = 0
        for path in self.paths:
            if not path.exists():
                raise FileNotFoundError(f"There is no log at {path}. Write one with monitor= or crag ask --log.")
        self._records = (record for path in self.paths for record in self._read(path))

    def __next__(self) -> Record:
        return next(self._records)

    def _read(self, path: Path) -> Iterator[Record]:
        skipped_before = self.skipped
        has_records = False
        for number, line in enumerate(self._lines(path), 1):
            line = line.strip("\ufeff\0 \t\r\n")
            record = _parse_record(line)
            if record is None:
                self.skipped += bool(line)
            elif record["format"] > FORMAT:
                raise ValueError(f"{path}, line {number}: the record is of a later release. Upgrade llama-index-crag.")
            else:
                has_records = True
                yield record
        if self.skipped > skipped_before and not has_records:
            raise ValueError(f"{path} is not a log of queries. Write one with monitor= or crag ask --log.")

    def _lines(self, path: Path) -> Iterator[str]:
        with path.open("rb") as file:
            try:
                data: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
                with io.TextIOWrapper(data, encoding=_encoding_of(data.peek(4)), errors="replace") as lines:
                    yield from lines
            except EOFError:  # An archive that was cut short.
                self.skipped += 1
            except (gzip.BadGzipFile, zlib.error) as error:
                raise ValueError(f"{path} is a damaged gzip file ({error}). Restore it, or leave it out.") from error


def read_log(path: PathLike | Iterable[PathLike], *more: PathLike) -> LogReader:
    """Return an iterator over the records of one or more logs. Each record is a dict, as the monitor wrote it.

    The files are read line by line, in the order given, and may be gzipped. Damaged lines are passed over, and counted
    in the iterator's `skipped`. A file that is no log raises `ValueError` when it is reached.

    Args:
        path: A log file, or a list of them.
        *more: Further log files.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else path
    return LogReader([*paths, *more])


def check_appendable(path: Path) -> None:
    """Raise `ValueError` if a record would damage this file."""
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith(_GZIP) or _encoding_of(start) != "utf-8":
        raise ValueError(f"{path} is compressed or UTF-16, so a record would damage it.")
    next(read_log(path), None)


class WithoutRepeats(Iterable[Record]):
    """The records, less those whose id and time were met before, as in logs that overlap. `repeats` counts those."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._records = records
        self.repeats = 0

    def __iter__(self) -> Iterator[Record]:
        seen = set()
        for record in self._records:
            key = hash(f"{record.get('id')} {record.get('time')}")  # A third of the text's size.
            if record.get("id") and key in seen:
                self.repeats += 1
            else:
                seen.add(key)
                yield record


def is_fully_graded(record: Mapping[str, Any]) -> bool:
    """False for a query that was stepped down or shed under load, whose verdict is not the whole grader's."""
    return bool((record.get("load") or {}).get("service", "full") == "full")


def _encoding_of(start: bytes) -> str:
    """A log is UTF-8, unless it has passed through a tool such as PowerShell, which marks what it wrote."""
    from bs4.dammit import EncodingDetector  # Slow to import, and not needed to write a log.

    return EncodingDetector.strip_byte_order_mark(start)[1] or "utf-8"


def _parse_record(line: str) -> Record | None:
    """None for a damaged line, and for one that another program wrote, which may have a "format" too."""
    try:
        value = json.loads(line)
    except ValueError:
        return None
    is_record = isinstance(value, dict) and "time" in value and "verdict" in value
    return value if is_record and isinstance(value.get("format"), int) else None
