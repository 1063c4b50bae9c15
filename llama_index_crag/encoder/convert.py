"""From a checkpoint to the files of a converted model. Only a cache miss imports this, and with it `onnx`."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from llama_index_crag.encoder.checkpoint import Tensors, read_json
from llama_index_crag.encoder.exported import adopt
from llama_index_crag.encoder.files import fetch, find, weights_of
from llama_index_crag.encoder.graph import WEIGHTS, Graph
from llama_index_crag.encoder.languages import is_multilingual
from llama_index_crag.encoder.spec import JUDGE_REPLIES, MAX_TOKENS, ModelSpec
from llama_index_crag.encoder.t5 import T5Judge, check_t5
from llama_index_crag.encoder.tokens import Tokenizer
from llama_index_crag.encoder.transformer import Transformer, check, first_position


def convert(spec: ModelSpec, folder: Path) -> None:
    """Write the graph, its weights, its tokenizer and its settings into an existing folder."""
    name = weights_of(spec)
    exported = name.endswith(".onnx")
    config_file = find(spec, "config.json") if exported else fetch(spec, "config.json")
    config = read_json(config_file) if config_file else {}
    if exported and spec.head == "judge":
        raise ValueError("a judge is read from model.safetensors, and not from an ONNX export")
    if not exported:
        (check_t5 if spec.head == "judge" else check)(config)
    sources = adopt(spec, name, folder) if exported else [fetch(spec, name)]
    tokenizer_file = fetch(spec, "tokenizer.json")
    description = read_json(tokenizer_file) | {"truncation": None, "padding": None}
    (folder / "tokenizer.json").write_text(json.dumps(description), encoding="utf-8")
    tokenizer = Tokenizer(folder / "tokenizer.json")
    if not exported:
        _write_graph(spec, config, Tensors(sources[0]), tokenizer, folder)
    positions = config.get("max_position_embeddings")
    settings = {
        "head": spec.head,
        "max_tokens": min(MAX_TOKENS, positions - first_position(config)) if positions else MAX_TOKENS,
        "multilingual": is_multilingual(description, tokenizer),
        "fingerprint": _fingerprint(spec, [*sources, tokenizer_file, *filter(None, [config_file])]),
    }
    (folder / "settings.json").write_text(json.dumps(settings), encoding="utf-8")


def _write_graph(
    spec: ModelSpec, config: Mapping[str, Any], tensors: Tensors, tokenizer: Tokenizer, folder: Path
) -> None:
    with (folder / WEIGHTS).open("wb") as weights:
        graph = Graph(weights)
        if spec.head == "judge":
            replies = [tokenizer.encode(word).ids[0] for word in JUDGE_REPLIES]
            output = T5Judge(spec, config, tensors, graph).build(replies)
        else:
            output = Transformer(spec, config, tensors, graph).build()
    (folder / "model.onnx").write_bytes(graph.serialize(output))


def _fingerprint(spec: ModelSpec, sources: Sequence[Path]) -> str:
    digest = hashlib.sha256(f"{spec.head} {spec.precision}".encode())
    for path in sources:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
