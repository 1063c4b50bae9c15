"""From a checkpoint to the files of a converted model. Only a cache miss imports this, and with it `onnx`."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from llama_index_crag.encoder.checkpoint import Tensors, read_json
from llama_index_crag.encoder.exported import adopt
from llama_index_crag.encoder.files import fetch, find, weights_of
from llama_index_crag.encoder.graph import WEIGHTS, Graph
from llama_index_crag.encoder.languages import is_multilingual
from llama_index_crag.encoder.spec import ModelSpec
from llama_index_crag.encoder.tokens import Tokenizer
from llama_index_crag.encoder.transformer import Transformer, check, first_position

_MAX_TOKENS = 512


def convert(spec: ModelSpec, folder: Path) -> None:
    """Write the graph, its weights, its tokenizer and its settings into an existing folder."""
    name = weights_of(spec)
    exported = name.endswith(".onnx")
    config_file = find(spec, "config.json") if exported else fetch(spec, "config.json")
    config = read_json(config_file) if config_file else {}
    if exported:
        sources = adopt(spec, name, folder)
    else:
        check(config)
        sources = [fetch(spec, name)]
        with (folder / WEIGHTS).open("wb") as weights:
            graph = Graph(weights)
            output = Transformer(spec, config, Tensors(sources[0]), graph).build()
        (folder / "model.onnx").write_bytes(graph.serialize(output))
    tokenizer_file = fetch(spec, "tokenizer.json")
    tokenizer = read_json(tokenizer_file) | {"truncation": None, "padding": None}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    positions = config.get("max_position_embeddings")
    settings = {
        "head": spec.head,
        "max_tokens": min(_MAX_TOKENS, positions - first_position(config)) if positions else _MAX_TOKENS,
        "multilingual": is_multilingual(tokenizer, Tokenizer(folder / "tokenizer.json")),
        "fingerprint": _fingerprint(spec, [*sources, tokenizer_file, *filter(None, [config_file])]),
    }
    (folder / "settings.json").write_text(json.dumps(settings), encoding="utf-8")


def _fingerprint(spec: ModelSpec, sources: Sequence[Path]) -> str:
    digest = hashlib.sha256(f"{spec.head} {spec.precision}".encode())
    for path in sources:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
