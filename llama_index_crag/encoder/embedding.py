"""A LlamaIndex embedder that needs neither PyTorch nor a key."""

import asyncio
import os
from typing import Any

from llama_index.core.base.embeddings.base import BaseEmbedding, Embedding

from llama_index_crag.encoder.loading import load_models
from llama_index_crag.encoder.model import vectors
from llama_index_crag.encoder.spec import EMBEDDER, ModelSpec


class LocalEmbedding(BaseEmbedding):
    """A LlamaIndex embedding model that runs on the CPU with ONNX Runtime. It needs neither a key nor PyTorch.

    It gives vectors of length 1, and reads a text of any length whole. A model that cannot load raises `ModelError`.

    Args:
        model: A model with mean pooling and no prompt prefix, named as for `LocalGrader`. The default is for English.
        **options: The options of LlamaIndex's `BaseEmbedding`. `embed_batch_size` is 32 by default.
    """

    def __init__(self, model: str | os.PathLike[str] = EMBEDDER, **options: Any) -> None:
        if unknown := options.keys() - {*type(self).model_fields, "class_name"}:
            raise TypeError(f"LocalEmbedding has no option {', '.join(sorted(unknown))}.")
        source = ModelSpec.of(options.pop("model_name", model), "embedding").source
        super().__init__(**{"embed_batch_size": 32, **options, "model_name": source})

    @classmethod
    def class_name(cls) -> str:
        return "LocalEmbedding"

    def warmup(self) -> None:
        """Download, convert and load the model now, so that the first query need not wait for it."""
        load_models(ModelSpec(self.model_name, "embedding"), retry=True)

    def _get_text_embeddings(self, texts: list[str]) -> list[Embedding]:
        (model,) = load_models(ModelSpec(self.model_name, "embedding"))
        return [vector.tolist() for vector in vectors(model, texts)]

    def _get_text_embedding(self, text: str) -> Embedding:
        return self._get_text_embeddings([text])[0]

    def _get_query_embedding(self, query: str) -> Embedding:
        return self._get_text_embedding(query)

    async def _aget_text_embeddings(self, texts: list[str]) -> list[Embedding]:
        return await asyncio.to_thread(self._get_text_embeddings, texts)

    async def _aget_text_embedding(self, text: str) -> Embedding:
        return await asyncio.to_thread(self._get_text_embedding, text)

    async def _aget_query_embedding(self, query: str) -> Embedding:
        return await asyncio.to_thread(self._get_query_embedding, query)
