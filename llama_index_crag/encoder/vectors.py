"""Running a mean-pooled sentence embedder on texts of any length."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from llama_index_crag.encoder.checkpoint import Floats
from llama_index_crag.encoder.model import Model
from llama_index_crag.encoder.tokens import windows

_WINDOW, _OVERLAP = 254, 32  # Sentence embedders are trained on short texts, and are run on at most 256 tokens.


def vectors(model: Model, texts: Sequence[str]) -> list[Floats]:
    """A unit vector for each text: the mean of its overlapping windows."""
    owners, inputs = [], []
    for owner, text in enumerate(texts):
        ids = model.tokenizer.encode(text).ids
        for window in windows(len(ids), min(_WINDOW, model.room), _OVERLAP):
            owners.append(owner)
            inputs.append(model.tokenizer.single(ids[window]))
    sums: dict[int, Any] = {}
    for owner, output in zip(owners, model.run(inputs), strict=True):
        sums[owner] = sums.get(owner, 0) + output[0]
    return [total / max(float(np.linalg.norm(total)), 1e-12) for total in sums.values()]
