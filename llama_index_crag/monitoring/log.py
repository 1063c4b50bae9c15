"""Log files: appending records as JSON Lines, and reading them back. Nothing here loads LlamaIndex."""

import gzip
import io
import json
import os
import sys
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

FORMAT = 1
Record = dict[str, Any]
PathLike = str | os.PathLike[str]

_LOCK_WAIT_SECONDS = 0.05
_LOCK_POLL_SECONDS = 0.0005
_GZIP = b"\x1f\x8b"
_START = '{"format":'
_MOST_FOREIGN_LINES = 1000
"""How many foreign lines may open a log, as when it was cut out of an application's output."""


class JsonLines:
    """A monitor's sink that appends each record to a file, as one line of JSON. `Monitor(path)` makes one for you.

    The file is opened for each record, so it can be rotated at any time. Processes may share it on a local POSIX file
    system. On Windows or NFS, give each process its own.

    Args:
        path: The log file, which is plain text. It is created with any missing folders, and only its owner can read it.

    Attributes:
        path: The file's absolute path.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        if self.path.suffix == ".gz":
            raise ValueError(f"A log is written as plain text, so {path} would mislead. Compress it once rotated.")

    def __repr__(self) -> str:
        return f"JsonLines({str(self.path)!r})"

    def __call__(self, record: Record) -> None:
        """Append one record, and raise `OSError` if it cannot be written."""
        line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        file = self._open()
        try:
            _lock(file)
            if os.fstat(file).st_size:
                os.lseek(file, -1, os.SEEK_END)
                if os.read(file, 1) != b"\n":  # A writer died mid-line.
                    line = b"\n" + line
            if os.write(file, line) < len(line):
                raise OSError("only a part of the record was written; the disk may be full")
        finally:
            os.close(file)

    def check(self) -> None:
        """Create the file now if it is missing, and raise `OSError` if it cannot be written."""
        os.close(self._open())

    def _open(self) -> int:
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
        try:
            return os.open(self.path, flags, 0o600)
        except FileNotFoundError:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            return os.open(self.path, flags, 0o600)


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
            if path.is_dir():
                raise ValueError(f"{path} is a folder. Name the log files in it.")
        self._records = (record for path in self.paths for record in self._read(path))

    def __next__(self) -> Record:
        return next(self._records)

    def _read(self, path: Path) -> Iterator[Record]:
        foreign_lines = 0
        is_log = False
        for number, line in enumerate(self._lines(path), 1):
            line = line.strip("\ufeff\0 \t\r\n")
            if not line:
                continue
            value = _parse_or_none(line)
            version = _format_of(value)
            if version == FORMAT:
                is_log = True
                yield value
                continue
            if version > FORMAT:
                raise ValueError(
                    f"{path}, line {number}: the record has format {version}, and this release reads up to {FORMAT}. "
                    "Upgrade llama-index-crag."
                )
            self.skipped += 1
            foreign_lines += 1
            is_torn_record = value is None and line != "{" and _START.startswith(line[: len(_START)])
            is_log = is_log or is_torn_record
            if foreign_lines > _MOST_FOREIGN_LINES and not is_log:
                break
        if foreign_lines and not is_log:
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

    The files are read line by line, and may be gzipped. Lines that are damaged or hold no record are passed over, and
    counted in the iterator's `skipped`.

    Args:
        path: A log file, or a list of them.
        *more: Further log files. All are read in the order given.

    Raises:
        FileNotFoundError: If a file is missing.
        ValueError: If a path is a folder. It is also raised while iterating, for a file that is no log, a damaged gzip
            file, or a record in the format of a later release.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else path
    return LogReader([*paths, *more])


def check_appendable(path: Path) -> None:
    """Raise `ValueError` if a record would damage this file."""
    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith(_GZIP) or _encoding_of(start) != "utf-8":
        raise ValueError(f"{path} is compressed or UTF-16, so a record would damage it.")
    try:
        next(read_log(path), None)
    except ValueError:
        raise ValueError(f"{path} holds something other than a log of queries.") from None


class WithoutRepeats(Iterable[Record]):
    """The records, less those whose id and time were met before, as in logs that overlap. `repeats` counts those."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._records = records
        self.repeats = 0

    def __iter__(self) -> Iterator[Record]:
        seen = set()
        for record in self._records:
            key = f"{record.get('id')} {record.get('time')}"
            if record.get("id") and key in seen:
                self.repeats += 1
            else:
                seen.add(key)
                yield record


def is_fully_graded(record: Mapping[str, Any]) -> bool:
    """False for a query that was stepped down or shed under load, whose verdict is not the whole grader's."""
    return bool((record.get("load") or {}).get("service", "full") == "full")


def _lock(file: int) -> None:
    """Wait briefly, then go on: an append is atomic anyway, and without the lock at worst a blank line is added."""
    if sys.platform != "win32":
        import fcntl

        until = time.monotonic() + _LOCK_WAIT_SECONDS
        while time.monotonic() < until:
            try:
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(_LOCK_POLL_SECONDS)
            except OSError:  # A file system without locks.
                return


def _encoding_of(start: bytes) -> str:
    """A log is UTF-8, unless it has passed through a tool such as PowerShell, which marks what it wrote."""
    from bs4.dammit import EncodingDetector  # Slow to import, and not needed to write a log.

    return EncodingDetector.strip_byte_order_mark(start)[1] or "utf-8"


def _format_of(value: Any) -> int:
    """The format of a record, or 0 for anything else. An application's own lines may have a "format" too."""
    is_record = isinstance(value, dict) and isinstance(value.get("time"), str) and "verdict" in value
    return int(value["format"]) if is_record and isinstance(value.get("format"), int) else 0


def _parse_or_none(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None
