"""A store for several workers on one host."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from pydantic import PositiveInt

from llama_index_crag.runtime.options import Seconds, checked
from llama_index_crag.runtime.secrets import PickledAsNew, describe_error
from llama_index_crag.stores.base import Clock, ForkLock, Outage, Store, StoreError

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS crag_v1 (key TEXT PRIMARY KEY, expires REAL NOT NULL, turn INTEGER, value BLOB NOT NULL);
CREATE INDEX IF NOT EXISTS crag_v1_expires ON crag_v1 (expires);
CREATE INDEX IF NOT EXISTS crag_v1_turn ON crag_v1 (turn);
"""


@checked
class SQLiteStore(PickledAsNew, Store):
    """A store for several workers on one host, kept in an SQLite file.

    Args:
        path: The file, which is made with its folder at first use, for its owner alone. It must be on a local disk.
        max_entries: The most cached results to keep; the oldest goes first. Budgets and breakers do not count.
        timeout: The seconds for which a call waits for another worker's write.
        clock: A function that gives the time in seconds since the epoch, for tests.
    """

    _pickled = "path", "max_entries", "timeout", "clock"

    def __init__(
        self,
        path: str | os.PathLike[str],
        max_entries: PositiveInt = 10_000,
        *,
        timeout: Seconds = 2.0,
        clock: Clock = time.time,
    ) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError("SQLiteStore needs the path of a file. To keep state in memory, use MemoryStore().")
        self.path = Path(path).expanduser().absolute()
        self.max_entries = max_entries
        self.timeout = timeout
        self.clock = clock
        self._outage = Outage(clock)
        self._connection: sqlite3.Connection | None = None
        # A connection carried across a fork corrupts SQLite's record of its file locks.
        self._lock = ForkLock(self._disconnect)

    @property
    def address(self) -> object:
        return self.path

    def get(self, key: str) -> str | None:
        with self._transaction("DEFERRED") as db:
            entry = self._live(db, key)
            return entry[0] if entry else None

    def set(self, key: str, value: str, ttl: float, *, evictable: bool = False) -> None:
        with self._transaction() as db:
            turn = None
            if evictable:
                [turn] = db.execute("SELECT coalesce(max(turn), 0) + 1 FROM crag_v1").fetchone()
                db.execute("DELETE FROM crag_v1 WHERE turn <= ?", (turn - self.max_entries,))
            self._put(db, key, value, self.clock() + ttl, turn)

    def delete(self, key: str) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM crag_v1 WHERE key = ?", (key,))

    def add(self, key: str, value: str, ttl: float) -> bool:
        with self._transaction() as db:
            if self._live(db, key):
                return False
            self._put(db, key, value, self.clock() + ttl)
            return True

    def increment(self, key: str, amount: int, ttl: float, limit: int | None = None) -> int | None:
        with self._transaction() as db:
            value, expires = self._live(db, key) or ("0", self.clock() + ttl)
            count = int(value) + amount
            if limit is not None and count > limit:
                return None
            self._put(db, key, str(count), expires)
            return count

    def close(self) -> None:
        """Close the file. The next call opens it again."""
        with self._lock:
            self._disconnect()

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    @contextmanager
    def _transaction(self, kind: str = "IMMEDIATE") -> Iterator[sqlite3.Connection]:
        with self._lock:
            self._outage.check()  # Under the lock, so that those who queued behind a failure fail at once.
            try:
                db = self._connection or self._connect()
                with db:
                    db.execute(f"BEGIN {kind}")
                    yield db
            except (sqlite3.Error, OSError) as error:
                self._disconnect()
                raise self._outage.begin(f"{self!r} cannot be used ({describe_error(error)}).") from None
            except ValueError:
                raise StoreError(f"An entry of {self!r} is not of the kind that was asked for.") from None
            self._outage.end()

    def _connect(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not self.path.exists():
            self.path.touch(0o600)  # It holds passages and facts. SQLite gives its side files the same mode.
        # Workers that switch a new file to WAL together fail at once, whatever the timeout.
        with FileLock(f"{self.path}.lock", timeout=self.timeout, mode=self.path.stat().st_mode & 0o777):
            self._connection = sqlite3.connect(
                self.path, timeout=self.timeout, isolation_level=None, check_same_thread=False
            )
            self._connection.executescript(_SCHEMA)
        return self._connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(sqlite3.Error):
                connection.close()

    def _live(self, db: sqlite3.Connection, key: str) -> tuple[str, float] | None:
        query = "SELECT CAST(value AS BLOB), expires FROM crag_v1 WHERE key = ? AND expires > ?"
        row = db.execute(query, (key, self.clock())).fetchone()
        return (row[0].decode(errors="surrogatepass"), row[1]) if row else None

    def _put(self, db: sqlite3.Connection, key: str, value: str, expires: float, turn: int | None = None) -> None:
        data = value.encode(errors="surrogatepass")
        db.execute("DELETE FROM crag_v1 WHERE expires <= ?", (self.clock(),))
        db.execute("REPLACE INTO crag_v1 VALUES (?, ?, ?, ?)", (key, expires, turn, data))
