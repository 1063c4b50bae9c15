"""Naming a model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from llama_index_crag.encoder.providers import CPU, Provider, Providers, read_providers

Head = Literal["classification", "answer", "embedding", "judge"]
Precision = Literal["int8", "float32"]

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
READER = "deepset/tinyroberta-squad2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_CROSS_ENCODER = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"
JUDGE = "google/flan-t5-base"
SMALL_JUDGE = "google/flan-t5-small"

JUDGE_REPLIES = ("yes", "no", "Yes", "No", "It")
"""The first words of a reply, whose logits a converted judge gives in this order."""
MAX_TOKENS = 512
"""The longest input that any model is given."""

_REVISIONS = {
    CROSS_ENCODER: "233902d25c440f23af6f7d6e94d2946bac0bee0a",
    READER: "12b287c9df677e28b07f0a023850dba68c997dbf",
    EMBEDDER: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    MULTILINGUAL_CROSS_ENCODER: "1427fd652930e4ba29e8149678df786c240d8825",
    JUDGE: "7bcac572ce56db69c1ea7c8af255c5d7c9672fc2",
    SMALL_JUDGE: "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab",
}

DOWNLOAD_MEGABYTES = {
    CROSS_ENCODER: 92,
    READER: 328,
    EMBEDDER: 91,
    JUDGE: 993,
    SMALL_JUDGE: 310,
    MULTILINGUAL_CROSS_ENCODER: 488,
}


@dataclass(frozen=True)
class ModelSpec:
    """A checkpoint and how to run it. `source` is a Hub name, optionally `name@revision`, or an absolute path."""

    source: str
    head: Head
    precision: Precision = "int8"
    providers: Providers = field(default=(), repr=False)  # Their options may hold a key.

    @classmethod
    def of(
        cls,
        model: str | os.PathLike[str],
        head: Head,
        precision: Precision = "int8",
        providers: Sequence[Provider] | None = None,
    ) -> "ModelSpec":
        """Read a user's argument: a path object, a path-like string or an existing file or folder is no Hub name.

        Only the CPU provider has the int8 operators, so with another one first the precision is float32.
        """
        if precision not in ("int8", "float32"):
            raise ValueError(f"precision is 'int8' or 'float32'; got {precision!r}.")
        name = os.fspath(model)
        if not name.strip():
            raise ValueError("A model is a Hugging Face name, a folder or an ONNX file; got an empty string.")
        if not isinstance(model, str) or name.startswith((".", "~")) or name.endswith(".onnx") or Path(name).is_dir():
            name = str(Path(name).expanduser().absolute())
        chosen = read_providers(providers)
        return cls(name, head, "float32" if chosen and chosen[0][0] != CPU else precision, chosen)

    @property
    def is_local(self) -> bool:
        return Path(self.source).is_absolute()

    @property
    def repository(self) -> str:
        return self.source.partition("@")[0]

    @property
    def revision(self) -> str:
        return self.source.partition("@")[2] or _REVISIONS.get(self.source, "main")
