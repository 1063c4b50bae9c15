import pickle

import numpy as np
import pytest

from llama_index_crag.encoder.embedding import LocalEmbedding


@pytest.mark.models
def test_like_texts_lie_close(call):
    embedder = LocalEmbedding()
    texts = ["Kittens drink milk.", "Tax returns are due in April.", "", "half a pair \ud83d"]
    vectors = np.array(call(embedder, "get_text_embedding_batch", texts))
    assert np.linalg.norm(vectors, axis=1) == pytest.approx([1] * 4, abs=1e-5)
    assert (vectors @ call(embedder, "get_query_embedding", "What do young cats eat?")).argmax() == 0


@pytest.mark.models
def test_the_end_of_a_long_text_counts(call):
    embedder, filler = LocalEmbedding(), "The committee met and approved the budget. " * 80
    query = call(embedder, "get_query_embedding", "volcanic eruption")
    ending = "The volcano erupted and lava poured out. " * 25
    plain, ended = (np.dot(query, call(embedder, "get_text_embedding", text)) for text in (filler, filler + ending))
    assert ended > plain + 0.03


def test_it_survives_pickling_and_serialization():
    embedder = LocalEmbedding("some/model")
    assert pickle.loads(pickle.dumps(embedder)).model_name == "some/model"
    assert LocalEmbedding.from_dict(embedder.to_dict()).model_name == "some/model"


def test_a_misspelt_option_raises():
    with pytest.raises(TypeError, match="modle"):
        LocalEmbedding(modle="some/model")
