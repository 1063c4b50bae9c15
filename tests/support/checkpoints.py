"""Tiny checkpoints with random weights."""

import json
import shutil

import numpy as np

from llama_index_crag.encoder.cache import converted
from llama_index_crag.encoder.spec import CROSS_ENCODER, ModelSpec

WIDTH = 16


def tokenizer_file():
    return converted(ModelSpec(CROSS_ENCODER, "classification")) / "tokenizer.json"


def write_checkpoint(folder, tokenizer, *, family="bert", dtype="F32", seed=0):
    """A one-layer classifier, whose weights every float type holds exactly."""
    square = ["attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense"]
    layers = {f"encoder.layer.0.{name}": (WIDTH, WIDTH) for name in (*square, "intermediate.dense", "output.dense")}
    inner, outer = ("pooler.dense", "classifier") if family == "bert" else ("classifier.dense", "classifier.out_proj")
    layers |= {inner: (WIDTH, WIDTH), outer: (1, WIDTH)}
    for name in ("embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"):
        layers[f"{name}.LayerNorm"] = (WIDTH,)
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    for name, rows in (("word", 30522), ("position", 66), ("token_type", 2)):
        shapes[f"embeddings.{name}_embeddings.weight"] = (rows, WIDTH)
    random, header, data = np.random.default_rng(seed), {}, b""
    for name, shape in shapes.items():
        values = (random.integers(-32, 32, shape) / 64).astype("<f4")
        stored = {"F32": values, "F16": values.astype("<f2"), "BF16": (values.view("<u4") >> 16).astype("<u2")}[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + stored.nbytes]}
        data += stored.tobytes()
    folder.mkdir(exist_ok=True)
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 66}
    (folder / "config.json").write_text(json.dumps({"model_type": family, **sizes}))
    shutil.copy(tokenizer, folder / "tokenizer.json")
    return ModelSpec.of(folder, "classification")
