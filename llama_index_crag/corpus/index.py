"""A current vector index of each of some folders."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from llama_index.core import VectorStoreIndex
from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.vector_stores.qdrant import QdrantVectorStore

from llama_index_crag.corpus.files import resolve_folder
from llama_index_crag.corpus.store import collection_name, embedded, served
from llama_index_crag.corpus.updating import Progress, Update, update


@dataclass(frozen=True)
class FolderIndex:
    """A folder's index, and what opening it changed. It serves sync callers only, as embedded Qdrant has one client."""

    folder: Path
    index: VectorStoreIndex
    update: Update

    @property
    def is_empty(self) -> bool:
        """Whether no file could be read. An empty index cannot be queried."""
        return not (self.update.embedded or self.update.unchanged)


@contextmanager
def open_folders(
    folders: Sequence[str | Path],
    embed_model: BaseEmbedding,
    *,
    qdrant_url: str | None = None,
    notify: Callable[[str], None] = lambda message: None,
    progress: Progress = lambda name, done, total: None,
) -> Iterator[list[FolderIndex]]:
    """Update and hold each folder's index, returned in the order given. A folder named twice is opened once."""
    paths = [resolve_folder(folder) for folder in folders]
    opened = {}
    with ExitStack() as stack:
        # Every process takes its locks in the same order, so two that want the same folders cannot deadlock.
        for path in sorted(set(paths)):
            name = collection_name(path, embed_model.model_name)
            client = stack.enter_context(served(qdrant_url) if qdrant_url else embedded(name, notify))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Payload indexes have no effect")
                store = QdrantVectorStore(name, client=client)
                index = VectorStoreIndex.from_vector_store(store, embed_model=embed_model)
                opened[path] = FolderIndex(path, index, update(path, index, client, name, progress))
        yield [opened[path] for path in paths]
