"""From a checkpoint to the files of a converted model. Only a cache miss imports this, and with it `onnx`."""

import json
from pathlib import Path

from llama_index_crag.encoder.checkpoint import Tensors, fetch, read_json
from llama_index_crag.encoder.graph import WEIGHTS, Graph
from llama_index_crag.encoder.spec import ModelSpec
from llama_index_crag.encoder.transformer import Transformer, check, first_position

_MAX_TOKENS = 512


def convert(spec: ModelSpec, folder: Path) -> None:
    """Write the graph, its weights, its tokenizer and its settings into an existing folder."""
    config = read_json(fetch(spec, "config.json"))
    check(config)
    tokenizer = read_json(fetch(spec, "tokenizer.json")) | {"truncation": None, "padding": None}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    tensors = Tensors(fetch(spec, "model.safetensors"))
    with (folder / WEIGHTS).open("wb") as weights:
        graph = Graph(weights)
        output = Transformer(spec, config, tensors, graph).build()
    (folder / "model.onnx").write_bytes(graph.serialize(output))
    max_tokens = min(_MAX_TOKENS, config["max_position_embeddings"] - first_position(config))
    (folder / "settings.json").write_text(json.dumps({"max_tokens": max_tokens}), encoding="utf-8")
