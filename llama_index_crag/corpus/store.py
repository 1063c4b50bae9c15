"""The Qdrant collection that holds one folder's chunks, embedded in the cache or on a server."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from qdrant_client import QdrantClient
from qdrant_client.http.exceptions import ApiException

from llama_index_crag.corpus.content import CorpusError
from llama_index_crag.folders import cache_dir
from llama_index_crag.keys import describe

FORMAT = 1
"""Raise it whenever reading, chunking or the payload changes: every folder is then indexed afresh."""


def collection_name(folder: Path, model: str) -> str:
    """One name for each folder, embedding model and format."""
    key = hashlib.sha256(os.fsencode(folder) + b"\0" + model.encode()).hexdigest()[:20]
    return f"crag-v{FORMAT}-{key}"


def index_dir() -> Path:
    """Where embedded indexes live: `CRAG_INDEX_DIR`, else `indexes` in the cache folder."""
    chosen = os.environ.get("CRAG_INDEX_DIR")
    return Path(chosen).expanduser() if chosen else cache_dir() / "indexes"


@contextmanager
def embedded(collection: str, notify: Callable[[str], None]) -> Iterator[QdrantClient]:
    """A client that this process alone holds. It waits for any other, and starts afresh if the store is damaged."""
    path = index_dir() / collection
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock"))
        try:
            lock.acquire(timeout=0)
        except Timeout:
            notify("Waiting for another crag command that is using this folder's index.")
            lock.acquire()
    except OSError as error:
        raise CorpusError(f"Cannot keep an index in {path.parent} ({error}). Set CRAG_INDEX_DIR.") from error
    try:
        try:
            client = QdrantClient(path=str(path))
        except (PermissionError, RuntimeError):  # Not damage: the store is another user's, or another program's.
            raise
        except Exception:  # Damage shows as an error from JSON, SQLite, pickle or Pydantic.
            notify("The stored index is damaged; building it again.")
            shutil.rmtree(path)
            client = QdrantClient(path=str(path))
        with closing(client):
            yield client
    finally:
        lock.release()


@contextmanager
def served(url: str) -> Iterator[QdrantClient]:
    """A client of a Qdrant server, with the key in `QDRANT_API_KEY` if that is set."""
    key = os.environ.get("QDRANT_API_KEY", "").strip()
    try:
        with closing(QdrantClient(url=url, api_key=key or None, timeout=60, check_compatibility=False)) as client:
            yield client
    except ApiException as error:
        raise CorpusError(
            f"The Qdrant server failed: {describe(error, key)}. Check its URL and QDRANT_API_KEY."
        ) from None
