"""Bringing a collection up to date with its folder.

There is no manifest to fall out of step. Each point carries its file's digest and number of chunks, so a file that an
interrupted run left half stored is seen to be incomplete.
"""

import hashlib
import uuid
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from llama_index.core import VectorStoreIndex
from llama_index.core.schema import TextNode
from qdrant_client import QdrantClient
from qdrant_client.models import Record

from llama_index_crag.corpus.chunking import chunk
from llama_index_crag.corpus.content import Content, Skipped, UnreadableError
from llama_index_crag.corpus.files import find_files

Progress = Callable[[str, float, int], None]
"""Takes a file's name, the number of files done (with a fraction within a long file) and their total."""

_BATCH = 32
_BOOKKEEPING = ["file_name", "file_digest", "file_chunks"]
_HIDDEN = [*_BOOKKEEPING, "page"]


@dataclass(frozen=True)
class Update:
    """What one update did, by file name."""

    embedded: tuple[str, ...]
    unchanged: tuple[str, ...]
    forgotten: tuple[str, ...]
    skipped: tuple[Skipped, ...]


def update(folder: Path, index: VectorStoreIndex, client: QdrantClient, collection: str, progress: Progress) -> Update:
    """Embed the files that are new or changed, and forget those that are gone or no longer readable."""
    files, skipped = find_files(folder)
    stored = _stored(client, collection)
    embedded, unchanged = [], []
    for done, file in enumerate(files):
        progress(file.name, done, len(files))
        try:
            data = file.load()
            digest = hashlib.sha256(data).hexdigest()
            if _is_whole(stored.get(file.name, []), digest):
                del stored[file.name]
                unchanged.append(file.name)
                continue
            nodes = _nodes(collection, file.name, digest, file.parse(data))
        except UnreadableError as error:
            skipped.append(Skipped(file.name, str(error)))
            continue
        _forget(client, collection, stored.pop(file.name, []))
        for start in range(0, len(nodes), _BATCH):
            progress(file.name, done + start / len(nodes), len(files))
            index.insert_nodes(nodes[start : start + _BATCH])
        embedded.append(file.name)
    _forget(client, collection, [point for points in stored.values() for point in points])
    return Update(tuple(embedded), tuple(unchanged), tuple(sorted(stored)), tuple(skipped))


def _stored(client: QdrantClient, collection: str) -> dict[str, list[Record]]:
    by_file = defaultdict(list)
    offset, more = None, client.collection_exists(collection)
    while more:
        points, offset = client.scroll(collection, limit=10_000, offset=offset, with_payload=_BOOKKEEPING)
        for point in points:
            by_file[(point.payload or {}).get("file_name", "")].append(point)
        more = offset is not None
    return dict(by_file)


def _is_whole(points: list[Record], digest: str) -> bool:
    marks = {(point.payload.get("file_digest"), point.payload.get("file_chunks")) for point in points if point.payload}
    return marks == {(digest, len(points))}


def _forget(client: QdrantClient, collection: str, points: list[Record]) -> None:
    if points:
        client.delete(collection, [point.id for point in points])


def _nodes(collection: str, name: str, digest: str, content: Content) -> list[TextNode]:
    chunks = [(page, piece) for page, text in enumerate(content.pages, 1) for piece in chunk(text)]
    shared = {"title": content.title, "file_name": name, "file_digest": digest, "file_chunks": len(chunks)}
    return [
        TextNode(
            id_=str(uuid.uuid5(uuid.NAMESPACE_URL, f"{collection}/{name}/{digest}/{number}")),
            text=piece,
            metadata=shared | ({"page": page} if len(content.pages) > 1 else {}),
            excluded_embed_metadata_keys=list(_HIDDEN),
            excluded_llm_metadata_keys=list(_HIDDEN),
        )
        for number, (page, piece) in enumerate(chunks)
    ]
