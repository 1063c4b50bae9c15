import hashlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from llama_index.core import VectorStoreIndex
from llama_index.core.schema import TextNode
from llama_index.vector_stores.qdrant import QdrantVectorStore
from qdrant_client import QdrantClient

from llama_index_crag.cli import folder_index as store
from llama_index_crag.cli.folder_index import open_folders
from llama_index_crag.encoder.embedding import LocalEmbedding
from tests.support.disks import files_limited_to
from tests.support.qdrant_cloud import FakeQdrantCloud, throttled
from tests.support.servers import Raw, _Fake

pytestmark = pytest.mark.models


class Counting(LocalEmbedding):
    """The real embedder, which counts its texts and can be interrupted."""

    count: int = 0
    interrupt_at: int = -1

    def _get_text_embeddings(self, texts):
        if self.count == self.interrupt_at:
            raise KeyboardInterrupt
        self.count += len(texts)
        return super()._get_text_embeddings(texts)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CRAG_INDEX_DIR", str(tmp_path / "indexes"))
    folder = tmp_path / "my docs"
    folder.mkdir()
    for name, text in {"a.txt": "Dahl is vegan.", "b.txt": "Pie has fish.", "c.txt": "Tart has egg."}.items():
        (folder / name).write_text(text)
    return folder


def run(folder, embedder=None, **options):
    """The update, how many texts it embedded, and every text that the index then holds."""
    embedder = embedder or Counting()
    with open_folders([folder], embedder, **options) as [opened]:
        count = embedder.count
        found = opened.index.as_retriever(similarity_top_k=100).retrieve("food")
        return opened.update, count, sorted(node.get_content() for node in found)


def test_a_second_run_embeds_only_changes_and_forgets_what_is_gone(folder):
    assert run(folder)[1] == 3
    assert run(folder)[1] == 0
    (folder / "b.txt").write_text("Pie has milk.")
    (folder / "c.txt").unlink()
    update, count, texts = run(folder)
    assert (update.embedded, update.unchanged, update.forgotten) == (("b.txt",), ("a.txt",), ("c.txt",))
    assert (count, texts) == (1, ["Dahl is vegan.", "Pie has milk."])
    assert sorted(path.name for path in folder.iterdir()) == ["a.txt", "b.txt"]


def test_a_file_that_becomes_unreadable_is_forgotten(folder):
    run(folder)
    (folder / "a.txt").write_text("")
    update, _, texts = run(folder)
    assert [item.name for item in update.skipped] == ["a.txt"]
    assert texts == ["Pie has fish.", "Tart has egg."]


def test_a_half_stored_file_is_finished(folder, monkeypatch):
    monkeypatch.setattr("llama_index_crag.cli.folder_index._BATCH", 1)
    (folder / "b.txt").write_text("Pie has fish. " * 100)
    with pytest.raises(KeyboardInterrupt):
        run(folder, Counting(interrupt_at=2))
    update, count, texts = run(folder)
    assert (update.unchanged, count) == (("a.txt",), 3)
    assert " ".join(texts).count("Pie has fish.") == 100


@pytest.mark.parametrize("victim", ["meta.json", "storage.sqlite"])
def test_a_damaged_index_says_which_folder_to_delete(folder, victim):
    before = run(folder)
    next(store.index_dir().rglob(victim)).write_bytes(b"garbage" * 100)
    with pytest.raises(store.CorpusError, match="delete") as raised:
        run(folder)
    shutil.rmtree(str(raised.value).rpartition("delete ")[2])
    assert run(folder) == before


def test_a_second_user_waits_for_the_first(folder):
    waiting = threading.Event()
    with ThreadPoolExecutor() as pool:
        with open_folders([folder], Counting()):
            second = pool.submit(run, folder, notify=lambda message: waiting.set())
            assert waiting.wait(30)
            assert not second.done()
        assert len(second.result(30)[0].unchanged) == 3


def test_a_folder_named_twice_is_opened_once(folder):
    with open_folders([folder, folder / ".." / folder.name], Counting()) as [first, second]:
        assert first is second


def test_folders_and_formats_do_not_share_an_index(folder, monkeypatch):
    run(folder)
    assert run(shutil.copytree(folder, folder.with_name("copy")))[1] == 3
    monkeypatch.setattr(store, "FORMAT", store.FORMAT + 1)
    assert run(folder)[1] == 3


def test_the_stored_format_is_as_in_its_sample(folder):
    """If this fails, raise `store.FORMAT` and save a new sample."""
    (folder / "a.txt").write_bytes(b"# Dahl\n\nIt is vegan.")
    with open_folders([folder], Counting()) as [opened]:
        node = opened.index.as_retriever().retrieve("Is dahl vegan?")[0].node
    sample = json.loads((Path(__file__).parents[1] / "samples" / f"chunk-v{store.FORMAT}.json").read_text())
    assert {"text": node.text, "metadata": node.metadata} == sample
    assert node.get_content("llm") == "title: Dahl\n\n# Dahl\n\nIt is vegan."


def test_each_chunk_knows_its_place_and_its_neighbours_in_its_own_file(folder):
    (folder / "a.txt").write_text("".join(f"Dahl {number} is vegan. " for number in range(150)))
    with open_folders([folder], Counting()) as [opened]:
        stored = opened.index.vector_store.get_nodes()
    chunks = sorted((n for n in stored if n.metadata["file_name"] == "a.txt"), key=lambda n: n.metadata["chunk"])
    ids = [chunk.node_id for chunk in chunks]
    assert len(ids) > 2 and [chunk.metadata["chunk"] for chunk in chunks] == list(range(len(ids)))
    assert [chunk.prev_node and chunk.prev_node.node_id for chunk in chunks] == [None, *ids[:-1]]
    assert [chunk.next_node and chunk.next_node.node_id for chunk in chunks] == [*ids[1:], None]


def test_indexing_needs_no_nltk_data(folder, monkeypatch):
    def refuse(*args):
        raise PermissionError("hard link")

    monkeypatch.setattr("llama_index.core.utils.GlobalsHelper.wait_for_nltk_check", refuse)
    monkeypatch.setattr("llama_index.core.utils.GlobalsHelper.punkt_tokenizer", property(refuse))
    (folder / "a.txt").write_text("".join(f"Dahl {number} is vegan. " for number in range(400)))
    assert " ".join(run(folder)[2]).count(" is vegan.") == 400


def test_an_index_is_private_and_outlives_a_full_disk(folder):
    run(folder)
    [path] = (path for path in store.index_dir().iterdir() if path.is_dir())
    assert path.stat().st_mode & 0o777 == 0o700
    (folder / "a.txt").write_text("Dahl is not vegan.")
    with pytest.raises(store.CorpusError, match="Free some disk space"), files_limited_to(0):
        run(folder)
    (folder / "a.txt").write_text("Dahl is vegan.")
    assert run(folder)[1] == 0


def test_a_file_keeps_its_old_chunks_until_the_new_are_stored(folder):
    run(folder)
    (folder / "a.txt").write_text("Dahl is not vegan.")
    with pytest.raises(KeyboardInterrupt):
        run(folder, Counting(interrupt_at=0))
    (folder / "a.txt").write_text("Dahl is vegan.")
    assert run(folder)[1] == 0


def test_an_index_of_the_first_release_is_replaced_unasked(folder):
    """That release had format 1, and left a table out."""
    name = store._collection_name(folder, Counting().model_name).replace(f"v{store.FORMAT}", "v1", 1)
    digest = hashlib.sha256((folder / "a.txt").read_bytes()).hexdigest()
    old = TextNode(text="Misread.", metadata={"file_name": "a.txt", "file_digest": digest, "file_chunks": 1})
    with closing(QdrantClient(path=str(store.index_dir() / name))) as client:
        VectorStoreIndex.from_vector_store(QdrantVectorStore(name, client=client), Counting()).insert_nodes([old])
    (folder / "d.csv").write_text("Meal,Salt\nDahl,1.10\n")
    update, _, texts = run(folder)
    assert update.embedded == ("a.txt", "b.txt", "c.txt", "d.csv")
    assert texts[0] == "Dahl is vegan." and texts[3].endswith("| Dahl | 1.10 |") and len(texts) == 4


@pytest.mark.parametrize(
    ("url", "reached"),
    [
        ("https://qdrant.example", "https://qdrant.example:443"),
        ("https://qdrant.example:6333", "https://qdrant.example:6333"),
        ("http://qdrant.example", "http://qdrant.example:6333"),
    ],
)
def test_the_port_of_a_server(url, reached):
    with store._server_client(url) as client:  # Nothing is sent.
        assert client.http.client.host == reached


class StrictServer(_Fake):
    """Holds one point of a file that is gone, and rejects every filter."""

    def respond(self, request):
        route = request.path.partition("?")[0].rpartition("/")[2]
        if request.body.get("filter"):
            return Raw(400, {"status": {"error": "Index required but not found"}})
        gone = {"points": [{"id": 7, "payload": {"file_name": "gone.txt"}}]}
        results = {"exists": {"exists": len(self.requests) > 1}, "scroll": gone, "delete": {"status": "completed"}}
        return Raw(body={"result": results[route], "status": "ok", "time": 0})


def test_strict_mode_needs_no_index(tmp_path):
    with StrictServer() as server, open_folders([tmp_path], Counting(), qdrant_url=server.url) as [opened]:
        assert opened.update.forgotten == ("gone.txt",)
    assert server.requests[-1].body["points"] == [7]


def test_a_throttled_read_is_named(folder):
    with FakeQdrantCloud() as server:
        run(folder, qdrant_url=server.url)
        server.faults["POST /points/scroll"] = throttled()
        with pytest.raises(store.CorpusError, match="try again"):
            run(folder, qdrant_url=server.url)
        assert run(folder, qdrant_url=server.url)[1] == 0


@pytest.mark.filterwarnings("ignore:Batch upload failed")
def test_a_throttled_upload_goes_on_after_the_wait(folder):
    with FakeQdrantCloud() as server:
        server.faults["PUT /points"] = throttled("1")
        assert len(run(folder, qdrant_url=server.url)[2]) == 3
