"""The JSON Lines sink."""

import json
import os
import sys
import time
from pathlib import Path

from llama_index_crag.monitoring.record import Record

_LOCK_WAIT = 0.05
_LOCK_POLL = 0.0005


class JsonLines:
    """Appends one line for each record to a file that only its owner can read. Processes may share the file.

    The file is opened for each record, so that it can be rotated or deleted at any time.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        if self.path.suffix == ".gz":
            raise ValueError(f"A log is written as plain text, so {path} would mislead. Compress it once rotated.")

    def __repr__(self) -> str:
        return f"JsonLines({str(self.path)!r})"

    def __call__(self, record: Record) -> None:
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
        """Create the file now, and raise OSError if it cannot be written."""
        os.close(self._open())

    def _open(self) -> int:
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
        try:
            return os.open(self.path, flags, 0o600)
        except FileNotFoundError:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            return os.open(self.path, flags, 0o600)


def _lock(file: int) -> None:
    """Wait briefly, then go on: an append is atomic anyway, and without the lock at worst a blank line is added."""
    if sys.platform != "win32":
        import fcntl

        until = time.monotonic() + _LOCK_WAIT
        while time.monotonic() < until:
            try:
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(_LOCK_POLL)
            except OSError:  # A file system without locks.
                return
