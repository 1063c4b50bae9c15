"""An instruction-tuned T5 as one ONNX graph that gives the logits of a few one-word replies to a prompt."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from llama_index_crag.encoder.checkpoint import Floats, Tensors
from llama_index_crag.encoder.graph import Graph, quantize
from llama_index_crag.encoder.spec import MAX_TOKENS, ModelSpec


def check_t5(config: Mapping[str, Any]) -> None:
    """Raise ValueError for an architecture that this module would get wrong."""
    if config.get("model_type") != "t5":
        raise ValueError(f"its model_type is {config.get('model_type')!r}, not t5")
    if config.get("feed_forward_proj") != "gated-gelu":
        raise ValueError("it is an original T5, which was not tuned to follow instructions")


class T5Judge:
    """Builds the encoder and the decoder's first step, which is all that a reply of one word needs."""

    def __init__(self, spec: ModelSpec, config: Mapping[str, Any], tensors: Tensors, graph: Graph) -> None:
        self._int8 = spec.precision == "int8"
        self._config, self._tensors, self._graph = config, tensors, graph
        self._heads: int = config["num_heads"]

    def build(self, replies: Sequence[int]) -> str:
        """Add the model to the graph. Its output is `[1, 1, replies]`: the logit of each of these token ids."""
        return self._graph.op("MatMul", self.first_step(), self._tensors["lm_head.weight"][list(replies)].T)

    def first_step(self) -> str:
        """The decoder's last hidden state after its start token."""
        table = self._tensors["shared.weight"]
        words = self._graph.op("Gather", table.astype(np.float16) if self._int8 else table, "ids")
        start = self._graph.constant(table[self._config["decoder_start_token_id"]].reshape(1, 1, -1))
        return self._decode(start, self._encode(self._graph.op("Cast", words, to=TensorProto.FLOAT)))

    def _encode(self, hidden: str) -> str:
        op, position_bias = self._graph.op, self._position_bias()
        for i in range(self._config["num_layers"]):
            layer = f"encoder.block.{i}.layer"
            normed = self._norm(hidden, f"{layer}.0.layer_norm")
            projections = self._weight(*(f"{layer}.0.SelfAttention.{part}" for part in "qkv"))
            query, key, value = self._graph.split(self._multiply(normed, projections), 3)
            attended = op(
                "MultiHeadAttention", query, key, value, "", "", position_bias, num_heads=self._heads, scale=1.0
            )
            hidden = op("Add", hidden, self._multiply(attended, self._weight(f"{layer}.0.SelfAttention.o")))
            hidden = self._feed_forward(hidden, f"{layer}.1")
        return self._norm(hidden, "encoder.final_layer_norm")

    def _decode(self, hidden: str, encoded: str) -> str:
        op = self._graph.op
        transposed = op("Transpose", encoded, perm=[0, 2, 1])
        for i in range(self._config.get("num_decoder_layers") or self._config["num_layers"]):
            layer = f"decoder.block.{i}.layer"
            # One token attends only to itself, which leaves the value and output matrices.
            both = self._weight(f"{layer}.0.SelfAttention.v") @ self._weight(f"{layer}.0.SelfAttention.o")
            hidden = op("Add", hidden, self._multiply(self._norm(hidden, f"{layer}.0.layer_norm"), both))
            normed = self._norm(hidden, f"{layer}.1.layer_norm")
            hidden = op("Add", hidden, self._cross_attend(normed, encoded, transposed, f"{layer}.1.EncDecAttention"))
            hidden = self._feed_forward(hidden, f"{layer}.2")
        return self._norm(hidden, "decoder.final_layer_norm")

    def _cross_attend(self, normed: str, encoded: str, transposed: str, name: str) -> str:
        """Attention of one query, without projecting the encoder's tokens.

        The key matrix is applied to the query instead, and the value matrix after the weighted sum. Each head has a
        row, in which a mask leaves only that head's channels.
        """
        op = self._graph.op
        own_channels = np.kron(np.eye(self._heads), np.ones(self._config["d_kv"])).astype(np.float32)
        queries = op("Mul", self._multiply(normed, self._weight(f"{name}.q")), own_channels)
        logits = op("MatMul", self._multiply(queries, self._weight(f"{name}.k").T), transposed)
        values = self._multiply(op("MatMul", op("Softmax", logits, axis=-1), encoded), self._weight(f"{name}.v"))
        attended = op("ReduceSum", op("Mul", values, own_channels), np.array([1], np.int64))
        return self._multiply(attended, self._weight(f"{name}.o"))

    def _feed_forward(self, hidden: str, layer: str) -> str:
        op, name = self._graph.op, f"{layer}.DenseReluDense"
        normed = self._norm(hidden, f"{layer}.layer_norm")
        gate, linear = self._graph.split(self._multiply(normed, self._weight(f"{name}.wi_0", f"{name}.wi_1")), 2)
        inner = op("Mul", op("FastGelu", gate), linear)
        return op("Add", hidden, self._multiply(inner, self._weight(f"{name}.wo")))

    def _position_bias(self) -> str:
        """`[1, heads, tokens, tokens]`, looked up by the distance from each token to each other."""
        op = self._graph.op
        learnt = self._tensors["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"]
        farthest = self._config.get("relative_attention_max_distance", 128)
        by_distance = learnt[_buckets(np.arange(-MAX_TOKENS, MAX_TOKENS), len(learnt), farthest)].T[None]
        zero, one = np.array(0, np.int64), np.array(1, np.int64)
        places = op("Range", zero, op("Gather", op("Shape", "ids"), one), one)
        distances = op("Sub", places, op("Unsqueeze", places, np.array([1], np.int64)))
        return op("Gather", by_distance, op("Add", distances, np.array(MAX_TOKENS, np.int64)), axis=2)

    def _norm(self, value: str, name: str) -> str:
        epsilon = float(self._config.get("layer_norm_epsilon", 1e-6))
        weight = self._tensors[f"{name}.weight"]
        return self._graph.op("SimplifiedLayerNormalization", value, weight, axis=-1, epsilon=epsilon)

    def _weight(self, *names: str) -> Floats:
        """The `[inputs, outputs]` weights of linear layers, side by side."""
        return np.concatenate([self._tensors[f"{name}.weight"] for name in names]).T

    def _multiply(self, value: str, weight: Floats) -> str:
        """A linear layer.

        T5 has a few huge channels and tokens, beside which int8 would round the others to nothing. So the size of each
        channel is shared between the input and the weights, and each token is divided by its own peak.
        """
        op = self._graph.op
        if not self._int8:
            return op("MatMul", value, weight)
        balance = np.sqrt(np.sqrt(np.square(weight).mean(axis=1)) + 1e-6).astype(np.float32)
        balanced = op("Mul", value, balance)
        peak = op("Max", op("ReduceMax", op("Abs", balanced), axes=[-1]), np.array(1e-6, np.float32))
        return op(
            "Mul", op("DynamicQuantizeMatMul", op("Div", balanced, peak), *quantize(weight / balance[:, None])), peak
        )


def _buckets(distances: NDArray[np.int64], count: int, farthest: int) -> NDArray[np.int64]:
    """T5's buckets: half for each direction, of which half are exact and the rest grow logarithmically."""
    half, exact, size = count // 2, count // 4, np.abs(distances)
    growth = np.log(np.maximum(size, 1) / exact) / math.log(farthest / exact)
    rough = np.minimum(exact + (growth * (half - exact) + 1e-6).astype(np.int64), half - 1)
    buckets: NDArray[np.int64] = (distances > 0) * half + np.where(size < exact, size, rough)
    return buckets
