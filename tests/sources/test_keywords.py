import gc
import threading

import pytest
from llama_index.core.schema import TextNode

from llama_index_crag.sources import keywords
from llama_index_crag.sources.keywords import Keywords, NodeKeywords, keywords_of_corpus

pytestmark = pytest.mark.usefixtures("patient")
PARTS = ["Part XK-4470 is a valve.", "Part XK-4471 is a pump.", "Der Schlüssel passt nicht.", "退款期限是三十天。", ""]


class Owner:
    pass


def loading(*texts):
    return lambda: [TextNode(id_=text, text=text) for text in texts]


@pytest.mark.parametrize(
    ("query", "best"),
    [("What is xk-4471?", [1, 0]), ("pumps", [1]), ("Schlüssel", [2]), ("退款期限", [3]), ("kettle", []), ("?", [])],
)
def test_texts_that_share_a_word_are_ranked(query, best):
    assert Keywords(PARTS).best(query, 5) == best
    assert Keywords(PARTS).best(query, 1) == best[:1]


@pytest.mark.parametrize("texts", [[], ["", "..."]])
def test_an_index_without_words_finds_nothing(texts):
    assert Keywords(texts).best("pump", 5) == []


def test_metadata_counts_unless_it_is_hidden_from_the_embedder():
    shown = TextNode(id_="shown", text="A valve.", metadata={"sku": "B77"})
    hidden = TextNode(id_="hidden", text="A pump.", metadata={"sku": "B77"}, excluded_embed_metadata_keys=["sku"])
    assert NodeKeywords([hidden, shown]).best("B77", 5) == ["shown"]


def test_a_corpus_is_indexed_again_when_its_state_changes_or_it_is_old(monkeypatch):
    owner = Owner()
    first = keywords_of_corpus(owner, 1, loading("pump"))
    assert keywords_of_corpus(owner, 1, loading("valve")) is first
    assert keywords_of_corpus(owner, 2, loading("valve")).best("valve", 5) == ["valve"]
    monkeypatch.setattr(keywords, "_OLDEST", 0.0)
    assert keywords_of_corpus(owner, 2, loading("hose")).best("hose", 5) == ["hose"]


def test_each_owner_has_its_own_index_for_as_long_as_it_lives():
    owner, other = Owner(), Owner()
    keywords_of_corpus(owner, 1, loading("pump"))
    assert keywords_of_corpus(other, 1, loading("valve")).best("pump", 5) == []
    key = id(owner)
    del owner
    gc.collect()
    assert key not in keywords._corpora


def test_queries_go_on_without_an_index_that_is_slow_to_build(monkeypatch):
    owner, may_end, builds = Owner(), threading.Event(), []

    def load():
        builds.append(may_end.wait(60))
        return loading("pump")()

    with monkeypatch.context() as hurried:
        hurried.setattr(keywords, "_LONGEST_WAIT", 0.0)
        assert [keywords_of_corpus(owner, 1, load) for _ in range(2)] == [None, None]
    may_end.set()
    assert (keywords_of_corpus(owner, 1, load).best("pump", 5), builds) == (["pump"], [True])


def test_a_failed_build_is_logged_without_its_message_and_tried_again(caplog):
    def load():
        raise OSError("a private text")

    owner = Owner()
    assert keywords_of_corpus(owner, 1, load) is None
    assert "OSError" in caplog.text and "private" not in caplog.text
    assert keywords_of_corpus(owner, 1, loading("pump")).best("pump", 5) == ["pump"]
