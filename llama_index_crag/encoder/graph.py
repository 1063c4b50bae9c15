"""Writing an ONNX graph. Weights go straight to a file beside it, so that a model is never whole in memory."""

from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from llama_index_crag.encoder.checkpoint import Floats

WEIGHTS = "weights.bin"
_FUSED = {"DynamicQuantizeMatMul", "MultiHeadAttention", "SkipLayerNormalization", "Gelu", "FastGelu"}
ALIGNMENT = 65536  # Lets ONNX Runtime map a tensor on every platform.


def quantize(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    """An `[inputs, outputs]` matrix as int8, with one scale for each output.

    A CPU without VNNI adds two neighbouring uint8 x int8 products in 16 bits, and saturates. That cannot happen while
    two neighbouring weights sum to at most 128, so the scale allows for the pairs too.
    """
    pairs = weight[:-1:2] + weight[1::2]
    peak = np.maximum(np.abs(weight).max(axis=0), np.abs(pairs).max(axis=0, initial=0))
    scale = (np.maximum(peak, 1e-12) / 127).astype(np.float32)
    return np.rint(weight / scale).astype(np.int8), scale


class Graph:
    """A graph from `ids` and `types`, both `[1, tokens]`, to one float output. Values are known by name."""

    def __init__(self, weights: BinaryIO) -> None:
        self._weights = weights
        self._nodes: list[NodeProto] = []
        self._tensors: list[TensorProto] = []

    def constant(self, values: NDArray[Any]) -> str:
        name = f"c{len(self._tensors)}"
        if values.nbytes < ALIGNMENT:
            self._tensors.append(numpy_helper.from_array(values, name))
            return name
        self._weights.write(bytes(-self._weights.tell() % ALIGNMENT))
        tensor = TensorProto(name=name, dims=values.shape, data_type=helper.np_dtype_to_tensor_dtype(values.dtype))
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", WEIGHTS), ("offset", self._weights.tell()), ("length", values.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
        self._weights.write(np.ascontiguousarray(values).data)
        self._tensors.append(tensor)
        return name

    def op(self, kind: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        return self._add(kind, inputs, 1, attributes)[0]

    def split(self, value: str, parts: int) -> list[str]:
        return self._add("Split", (value,), parts, {"axis": -1})

    def _add(
        self, kind: str, inputs: tuple[str | NDArray[Any], ...], count: int, attributes: dict[str, Any]
    ) -> list[str]:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        outputs = [f"v{len(self._nodes)}_{i}" for i in range(count)]
        domain = "com.microsoft" if kind in _FUSED else None
        self._nodes.append(helper.make_node(kind, names, outputs, domain=domain, **attributes))
        return outputs

    def serialize(self, output: str) -> bytes:
        inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, [1, "tokens"]) for name in ("ids", "types")]
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self._nodes, "encoder", inputs, outputs, self._tensors)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString())
