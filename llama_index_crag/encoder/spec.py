"""Naming a model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Head = Literal["classification", "answer", "embedding"]
Precision = Literal["int8", "float32"]

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
READER = "deepset/tinyroberta-squad2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

_REVISIONS = {
    CROSS_ENCODER: "233902d25c440f23af6f7d6e94d2946bac0bee0a",
    READER: "12b287c9df677e28b07f0a023850dba68c997dbf",
    EMBEDDER: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
}


@dataclass(frozen=True)
class ModelSpec:
    """A checkpoint and how to run it. `source` is a Hub name, optionally `name@revision`, or an absolute folder."""

    source: str
    head: Head
    precision: Precision = "int8"

    @classmethod
    def of(cls, model: str | os.PathLike[str], head: Head, precision: Precision = "int8") -> "ModelSpec":
        """Read a user's argument: a path object, a path-like string or an existing folder is no Hub name."""
        if precision not in ("int8", "float32"):
            raise ValueError(f"precision is 'int8' or 'float32'; got {precision!r}.")
        name = os.fspath(model)
        if not name.strip():
            raise ValueError("A model is a Hugging Face name or a folder; got an empty string.")
        if not isinstance(model, str) or name.startswith((".", "~")) or Path(name).is_dir():
            name = str(Path(name).expanduser().absolute())
        return cls(name, head, precision)

    @property
    def is_folder(self) -> bool:
        return Path(self.source).is_absolute()

    @property
    def repository(self) -> str:
        return self.source.partition("@")[0]

    @property
    def revision(self) -> str:
        return self.source.partition("@")[2] or _REVISIONS.get(self.source, "main")
