"""Importing optional dependencies."""

from importlib import import_module
from types import ModuleType

from llama_index_crag.errors import CragError


class MissingExtraError(CragError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an error that names the extra which installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'This needs {error.name or module}, which is not installed. Run: pip install "llama-index-crag[{extra}]"'
        ) from error
