"""Finding a model's files, on disk or on the Hugging Face Hub."""

import logging
from collections.abc import Iterable
from pathlib import Path

from llama_index_crag.encoder.spec import DOWNLOAD_MEGABYTES, ModelSpec
from llama_index_crag.errors import ModelError

logger = logging.getLogger(__name__)

_WEIGHTS = ("model.safetensors", "model.onnx", "onnx/model.onnx")
_REMEDIES = {
    "tokenizer.json": "AutoTokenizer's save_pretrained() writes it.",
    "config.json": "The model's save_pretrained() writes it.",
}


def announce_downloads(specs: Iterable[ModelSpec]) -> None:
    """Say which of these models the Hub must supply, and their size, before the first byte is fetched."""
    if not (names := [spec.source for spec in specs if not spec.is_local and not _is_downloaded(spec)]):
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
    if path := find(spec, name):
        return path
    raise ModelError(f"{spec.source} has no {name}. {_REMEDIES.get(name, 'Export the model again.')}")


def find(spec: ModelSpec, name: str) -> Path | None:
    """One file of a model, downloaded with a progress bar if need be. An ONNX file's lie beside it or a folder up."""
    if not spec.is_local:
        return _download(spec, name)
    source = Path(spec.source)
    if not source.exists():
        raise ModelError(f"{source} does not exist. Name a model's folder or an ONNX file.")
    if source.is_file() and not _is_onnx_file(spec):
        raise ModelError(f"{source} is no .onnx file. Name the model's folder instead.")
    folders = source.parents[:2] if _is_onnx_file(spec) else [source]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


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


def _download(spec: ModelSpec, name: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(spec.repository, name, revision=spec.revision))
    except Exception as error:
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        raise ModelError(
            f"Could not download {name} of {spec.source} from the Hugging Face Hub ({type(error).__name__}). "
            "Check the name and the connection, or name a folder that holds the model."
        ) from error
