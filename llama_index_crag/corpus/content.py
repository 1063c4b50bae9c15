"""What reading a folder yields."""

from dataclasses import dataclass

from llama_index_crag.errors import CragError


class CorpusError(CragError):
    """A folder could not be read or indexed."""


class UnreadableError(CorpusError):
    """One file cannot be read. The message is the reason, without the file's name."""


@dataclass(frozen=True)
class Content:
    """A file's text. Only a PDF has more than one page; `title` is "" where the file states none."""

    title: str
    pages: tuple[str, ...]


@dataclass(frozen=True)
class Skipped:
    """A file or folder that was left out, by its path inside the folder."""

    name: str
    reason: str
