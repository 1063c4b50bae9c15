"""Finding a folder's documents, and reading one."""

import os
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from llama_index_crag.corpus.content import Content, CorpusError, Skipped, UnreadableError
from llama_index_crag.corpus.markup import read_html
from llama_index_crag.corpus.pdf import read_pdf
from llama_index_crag.corpus.plain import read_plain

MAX_BYTES = 50_000_000
MAX_CHARACTERS = 5_000_000
_MAX_TITLE = 200
_READERS: dict[str, Callable[[bytes], Content]] = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".mdx", ".rst"), read_plain),
    **dict.fromkeys((".html", ".htm", ".xhtml"), read_html),
    ".pdf": read_pdf,
}


@dataclass(frozen=True)
class File:
    """A document, with its path inside the folder as `name`."""

    path: Path
    name: str

    def load(self) -> bytes:
        try:
            with self.path.open("rb") as stream:
                if os.fstat(stream.fileno()).st_size > MAX_BYTES:
                    raise UnreadableError(f"it is over the limit of {MAX_BYTES // 10**6} MB (split it)")
                return stream.read()
        except OSError as error:
            raise UnreadableError(_reason(error)) from error

    def parse(self, data: bytes) -> Content:
        """The content of the loaded bytes. A file that states no title gets one from its name."""
        if not data:
            raise UnreadableError("it is empty")
        content = _READERS[self.path.suffix.lower()](data)
        if not any(content.pages):
            raise UnreadableError("it holds no text")
        if sum(map(len, content.pages)) > MAX_CHARACTERS:
            raise UnreadableError(f"it is over the limit of {MAX_CHARACTERS:,} characters (split it)")
        title = content.title or Path(self.name).stem.replace("_", " ").replace("-", " ")
        return Content(" ".join(title[:_MAX_TITLE].split()), content.pages)


def resolve_folder(folder: str | Path) -> Path:
    """The folder's one true path, however it was named."""
    if folder == "":  # As from an unset shell variable. `Path` would take it for the current folder.
        raise CorpusError('The folder\'s name is empty; use "." for the current folder.')
    path = Path(os.path.realpath(Path(folder).expanduser()))
    if not path.is_dir():
        problem = "is a file; name the folder that holds it" if path.exists() else "does not exist; check the path"
        raise CorpusError(f"{folder} {problem}.")
    return path


def find_files(folder: Path) -> tuple[list[File], list[Skipped]]:
    """The documents under a folder, and what was left out. Links are followed, but no folder is entered twice."""
    files, skipped = [], []
    pending, seen = [folder], {folder.resolve()}
    while pending:
        parent = pending.pop()
        try:
            # Links come last, so that a folder is known by its own name.
            paths = sorted(parent.iterdir(), key=lambda path: (path.is_symlink(), path.name))
        except OSError as error:
            if parent == folder:
                raise CorpusError(f"{folder}: {_reason(error)}.") from error
            skipped.append(Skipped(_name(parent, folder), _reason(error)))
            continue
        for path in paths:
            name = _name(path, folder)
            if path.name.startswith((".", "~$")):
                skipped.append(Skipped(name, "it is hidden"))
                continue
            try:
                mode = path.stat().st_mode
            except OSError as error:
                skipped.append(Skipped(name, _reason(error)))
                continue
            if stat.S_ISDIR(mode):
                real = path.resolve()
                if real in seen or (path.is_symlink() and (real.is_relative_to(folder) or real in folder.parents)):
                    skipped.append(Skipped(name, "it links to a folder inside or above those being read"))
                else:
                    seen.add(real)
                    pending.append(path)
            elif not stat.S_ISREG(mode):
                skipped.append(Skipped(name, "it is not a regular file"))
            elif path.suffix.lower() not in _READERS:
                skipped.append(Skipped(name, "it is not text, Markdown, HTML or PDF by its extension"))
            else:
                files.append(File(path, name))
    return sorted(files, key=lambda file: file.name), skipped


def _name(path: Path, folder: Path) -> str:
    # Bytes of a name that are not UTF-8 arrive as lone surrogates, which can be neither stored nor printed.
    return os.fsencode(path.relative_to(folder).as_posix()).decode(errors="backslashreplace")


def _reason(error: OSError) -> str:
    return f"it cannot be opened ({error.strerror or error})"
