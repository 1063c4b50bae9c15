"""Reading a checkpoint's configuration and tensors."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MAX_HEADER = 100_000_000  # The limit of the safetensors format.


def read_json(path: Path) -> dict[str, Any]:
    content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} holds no JSON object")
    return content


class Tensors:
    """A safetensors file, read one tensor at a time as float32.

    The safetensors library has no bfloat16 for NumPy, and keeps every page that it has read in the process's memory.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            if not 0 < size <= min(_MAX_HEADER, path.stat().st_size):
                raise ValueError(f"{path.name} is not a safetensors file; it may be a Git LFS pointer")
            header = json.loads(file.read(size))
        self._start = 8 + size
        self._entries = {_plain_name(name): entry for name, entry in header.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Floats:
        if name not in self:
            raise ValueError(f"the checkpoint has no tensor {name}")
        entry = self._entries[name]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name} is {entry['dtype']}, not one of {', '.join(_DTYPES)}")
        count = math.prod(entry["shape"])
        offset = self._start + entry["data_offsets"][0]
        values = np.fromfile(self._path, _DTYPES[entry["dtype"]], count, offset=offset)
        if values.size != count:
            raise ValueError(f"{self._path.name} is cut short")
        if entry["dtype"] == "BF16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(entry["shape"])


def _plain_name(name: str) -> str:
    """A tensor's name without its architecture's prefix, and without the layer norm names of old checkpoints."""
    for prefix in ("bert.", "roberta.", "electra."):
        name = name.removeprefix(prefix)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
