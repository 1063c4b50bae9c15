"""Which model to run, and where its files are."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from llama_index_crag.encoder.hub import download
from llama_index_crag.encoder.telemetry import import_onnxruntime
from llama_index_crag.errors import ModelError
from llama_index_crag.runtime.secrets import CopiedShallowly

Provider = str | tuple[str, Mapping[str, object]]
"""As ONNX Runtime takes it: a name, or a name with its options."""
Providers = tuple[tuple[str, tuple[tuple[str, str], ...]], ...]

CPU = "CPUExecutionProvider"

Head = Literal["classification", "embedding", "judge"]
Precision = Literal["int8", "float32"]

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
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
    EMBEDDER: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    MULTILINGUAL_CROSS_ENCODER: "1427fd652930e4ba29e8149678df786c240d8825",
    JUDGE: "7bcac572ce56db69c1ea7c8af255c5d7c9672fc2",
    SMALL_JUDGE: "0fc9ddf78a1e988dac52e2dac162b0ede4fd74ab",
}

DOWNLOAD_MEGABYTES = {
    CROSS_ENCODER: 92,
    EMBEDDER: 91,
    JUDGE: 993,
    SMALL_JUDGE: 310,
    MULTILINGUAL_CROSS_ENCODER: 488,
}

logger = logging.getLogger(__name__)

_WEIGHTS = ("model.safetensors", "model.onnx", "onnx/model.onnx")
_REMEDIES = {
    "tokenizer.json": "AutoTokenizer's save_pretrained() writes it.",
    "config.json": "The model's save_pretrained() writes it.",
}


@dataclass(frozen=True)
class ModelSpec(CopiedShallowly):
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
        """Read a user's argument: a path object, a path-like string or an existing file or folder is no Hub name."""
        name = os.fspath(model)
        if not name.strip():
            raise ValueError("A model is a Hugging Face name, a folder or an ONNX file; got an empty string.")
        if not isinstance(model, str) or name.startswith((".", "~")) or name.endswith(".onnx") or Path(name).is_dir():
            name = str(Path(name).expanduser().absolute())
        chosen = read_providers(providers)
        if chosen and chosen[0][0] != CPU:  # Only the CPU provider has the int8 operators.
            precision = "float32"
        return cls(name, head, precision, chosen)

    @property
    def is_local(self) -> bool:
        return Path(self.source).is_absolute()

    @property
    def repository(self) -> str:
        return self.source.partition("@")[0]

    @property
    def revision(self) -> str:
        return self.source.partition("@")[2] or _REVISIONS.get(self.source, "main")

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names the providers and their options, but holds no option's value."""
        names = tuple((name, tuple(option for option, _ in options)) for name, options in self.providers)
        return _unpickle_spec, (self.source, self.head, self.precision, names)


def _unpickle_spec(
    source: str,
    head: Head,
    precision: Precision,
    names: Sequence[tuple[str, Sequence[str]]],
) -> ModelSpec:
    lost = ", ".join(option for _, options in names for option in options)
    if lost:
        logger.warning("A pickle holds no provider options, so %s runs without %s. Build it anew.", source, lost)
    return ModelSpec(source, head, precision, tuple((name, ()) for name, _ in names))


def read_providers(providers: Sequence[Provider] | None) -> Providers:
    """A user's argument in hashable form. Raises ValueError for a provider that the installed runtime lacks."""
    if not providers:
        return ()
    available = import_onnxruntime().get_available_providers()
    frozen = []
    for provider in providers:
        name, options = (provider, {}) if isinstance(provider, str) else provider
        frozen.append((name, tuple(sorted((key, str(value)) for key, value in options.items()))))
        if name not in available:
            raise ValueError(
                f"The installed ONNX Runtime has no {name}, only {', '.join(available)}. "
                "Install a build that has it, such as onnxruntime-gpu in place of onnxruntime."
            )
    return tuple(frozen)


def announce_downloads(specs: Iterable[ModelSpec]) -> None:
    """Say which of these models the Hub must supply, and their size, before the first byte is fetched."""
    names = [spec.source for spec in specs if not spec.is_local and not _is_downloaded(spec)]
    if not names:
        return
    megabytes = sum(DOWNLOAD_MEGABYTES.get(name, 0) for name in names)
    size = f"{megabytes:,} MB" if all(name in DOWNLOAD_MEGABYTES for name in names) else "a progress bar shows the size"
    logger.warning("Downloading %s from the Hugging Face Hub (%s). This happens once.", ", ".join(names), size)


def weights_of(spec: ModelSpec) -> str:
    """The name, for `fetch`, of a safetensors file, or failing that of an ONNX file."""
    if _is_onnx_file(spec):
        return Path(spec.source).name
    for name in _WEIGHTS:
        if find(spec, name):
            return name
    raise ModelError(
        f"{spec.source} has none of {', '.join(_WEIGHTS)}. Name an ONNX file itself, or load the model in "
        "transformers and save_pretrained() it: pickled and sharded weights are not read."
    )


def fetch(spec: ModelSpec, name: str) -> Path:
    """`find`, for a file that the model must have."""
    if path := find(spec, name):
        return path
    raise ModelError(f"{spec.source} has no {name}. {_REMEDIES.get(name, 'Export the model again.')}")


def find(spec: ModelSpec, name: str) -> Path | None:
    """One file of a model, downloaded with a progress bar if need be. An ONNX file's lie beside it or a folder up."""
    if not spec.is_local:
        return download(spec.repository, spec.revision, name)
    source = Path(spec.source)
    if not source.exists():
        raise ModelError(f"{source} does not exist. Name a model's folder or an ONNX file.")
    if source.is_file() and not _is_onnx_file(spec):
        raise ModelError(f"{source} is no .onnx file. Name the model's folder instead.")
    folders = source.parents[:2] if _is_onnx_file(spec) else [source]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def download_files(spec: ModelSpec) -> None:
    """Fetch the weights, the tokenizer and the configuration of a model from the Hub."""
    for name in (weights_of(spec), *_REMEDIES):
        find(spec, name)


def local_files(spec: ModelSpec) -> list[Path]:
    """The files whose change makes a local model another one."""
    weights = fetch(spec, weights_of(spec))
    data = sorted(path for path in weights.parent.iterdir() if path.name.startswith(weights.name) and path.is_file())
    return [*filter(None, (find(spec, name) for name in _REMEDIES)), *data]


def _is_onnx_file(spec: ModelSpec) -> bool:
    return spec.is_local and spec.source.endswith(".onnx") and not Path(spec.source).is_dir()


def _is_downloaded(spec: ModelSpec) -> bool:
    from huggingface_hub import try_to_load_from_cache

    try:
        return any(
            isinstance(try_to_load_from_cache(spec.repository, name, revision=spec.revision), str) for name in _WEIGHTS
        )
    except ValueError:  # A name that the Hub does not allow, which the download then reports.
        return False
