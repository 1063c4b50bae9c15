import multiprocessing

import pytest

from llama_index_crag.encoder.embedding import LocalEmbedding


@pytest.mark.models
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_worker_runs_its_parents_model():
    embed = LocalEmbedding().get_text_embedding
    expected = embed("a fork in the road")
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(embed("a fork in the road")), daemon=True)
    child.start()
    assert results.get(timeout=30) == expected
