"""One ONNX graph in ONNX Runtime: ours, or one exported with the usual names for its inputs and outputs."""

from pathlib import Path

import numpy as np

from llama_index_crag.encoder.checkpoint import Floats
from llama_index_crag.encoder.providers import CPU, Providers
from llama_index_crag.encoder.spec import Head
from llama_index_crag.encoder.telemetry import import_onnxruntime
from llama_index_crag.encoder.tokens import Input
from llama_index_crag.errors import ModelError

_ROLES = {"ids": "ids", "types": "types", "input_ids": "ids", "token_type_ids": "types", "attention_mask": "mask"}
_INTEGERS = {"tensor(int64)": np.int64, "tensor(int32)": np.int32}
_OUTPUTS = {
    "classification": ["logits"],
    "answer": ["start_logits", "end_logits"],
    "embedding": ["last_hidden_state"],
    "judge": ["logits"],
}


class Session:
    def __init__(self, path: Path, head: Head, providers: Providers = ()) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_mem_pattern = False  # It would keep a plan for each length of input.
        options.log_severity_level = 3
        chosen = [(name, dict(settings)) for name, settings in providers] or [(CPU, {})]
        self._session = onnxruntime.InferenceSession(str(path), options, chosen)
        # ONNX Runtime only warns, and moves to the CPU.
        if providers and not {name for name, _ in providers}.intersection(self._session.get_providers()):
            raise ModelError(f"{providers[0][0]} did not start. Check its drivers, or add {CPU} to the providers.")
        self._head = head
        self._inputs = {each.name: each.type for each in self._session.get_inputs()}
        for name, kind in self._inputs.items():
            if name not in _ROLES or kind not in _INTEGERS:
                raise ValueError(f"its input {name} is none of the integer input_ids, attention_mask, token_type_ids")
        self.exported = "ids" not in self._inputs
        names = [each.name for each in self._session.get_outputs()]
        self._outputs = _OUTPUTS[head] if set(_OUTPUTS[head]) <= set(names) else names[:1]
        if self.exported and self._outputs != _OUTPUTS[head] and (head == "answer" or "start_logits" in names):
            raise ValueError(f"its outputs are {', '.join(names)}, not {', '.join(_OUTPUTS[head])}")

    def run(self, sequence: Input) -> Floats:
        """A `[rows, values]` array."""
        values = {"ids": sequence.ids, "types": sequence.types, "mask": [1] * len(sequence.ids)}
        feed = {name: np.array([values[_ROLES[name]]], _INTEGERS[kind]) for name, kind in self._inputs.items()}
        outputs = [np.array(output[0], np.float32) for output in self._session.run(self._outputs, feed)]
        if not self.exported:
            return outputs[0]
        if self._head == "answer":
            return np.stack(outputs, axis=-1)
        if self._head == "classification" and outputs[0].ndim > 1:
            raise ValueError("it gives a value for each token, so it has no sequence classification head")
        rows: Floats = np.atleast_2d(outputs[0]).mean(axis=0, keepdims=True)
        return rows
