"""Finding the documents of a folder, and reading each within the limits."""

import os
import re
import stat
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from llama_index_crag.errors import CragError
from llama_index_crag.readers.by_extension import READERS, SAVE_AS, SOURCE_CODE
from llama_index_crag.readers.content import MAX_BYTES, Content, check_length
from llama_index_crag.runtime.nodes import NAMED_FOR_THEIR_FOLDER
from llama_index_crag.text.formats import UnreadableError

_MAX_TITLE = 200
_INSTALLED_FOLDERS = ("node_modules", "bower_components", "site-packages", "__pycache__", "__MACOSX")
_SIGNS_OF_INSTALLED_FOLDER = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_GENERATED = re.compile(r".*\.min\.(js|css)|.*[.-]lock(\.json|\.ya?ml)?", re.IGNORECASE)
_HOLDS_SECRETS = re.compile(
    r"(.*[ ._-])?(secrets?|credentials?|passwords|(api|access|private)[ _-]?keys?)( \(\d+\))?\.\w+", re.IGNORECASE
)
_COULD_LIST_SECRETS = (".txt", ".text", ".csv", ".tsv", ".xlsx", ".xlsm", *SOURCE_CODE)
"""A page or a report with such a name is about secrets, and is read."""
_PRIVATE_KEY = re.compile(r"-----BEGIN ([A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----)(?:(?!-----).)*+-----END \1", re.S)


class CorpusError(CragError):
    """A folder could not be read or indexed."""


@dataclass(frozen=True)
class Skipped:
    """A file or folder that was left out, by its path inside the folder."""

    name: str
    reason: str


def resolve_folder(folder: str | Path) -> Path:
    """The folder's one true path, however it was named."""
    if folder == "":  # As from an unset shell variable. `Path` would take it for the current folder.
        raise CorpusError('The folder\'s name is empty; use "." for the current folder.')
    path = Path(os.path.realpath(Path(folder).expanduser()))
    if not path.is_dir():
        problem = "is a file; name the folder that holds it" if path.exists() else "does not exist; check the path"
        raise CorpusError(f"{folder} {problem}.")
    return path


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
            raise UnreadableError(_cannot_open(error)) from error

    def parse(self, data: bytes) -> Content:
        """The content of the loaded bytes, without private keys. A file that states no title gets its name."""
        if not data:
            raise UnreadableError("it is empty")
        content = READERS[self.path.suffix.lower()](data)
        if not any(content.pages):
            raise UnreadableError("it holds no text")
        check_length(sum(map(len, content.pages)))
        title = " ".join((content.title or self._title_from_name())[:_MAX_TITLE].split())
        pages = tuple(_PRIVATE_KEY.sub("(private key left out)", page) for page in content.pages)
        return replace(content, title=title, pages=pages)

    def _title_from_name(self) -> str:
        name = PurePosixPath(self.name)
        if name.suffix.lower() in SOURCE_CODE:
            return self.name
        words = name.parent.name if name.stem.lower() in NAMED_FOR_THEIR_FOLDER and name.parent.name else name.stem
        return words.replace("_", " ").replace("-", " ")


def find_files(folder: Path) -> tuple[list[File], list[Skipped]]:
    """The documents under a folder, and what was left out. Links are followed, but no folder is entered twice."""
    files = []
    skipped = []
    pending = [folder]
    seen = {folder.resolve()}
    while pending:
        parent = pending.pop()
        try:
            # Links come last, so that a folder is known by its own name.
            paths = sorted(parent.iterdir(), key=lambda path: (path.is_symlink(), path.name))
        except OSError as error:
            if parent == folder:
                raise CorpusError(f"{folder}: {_cannot_open(error)}.") from error
            skipped.append(Skipped(_name_inside(parent, folder), _cannot_open(error)))
            continue
        for path in paths:
            name = _name_inside(path, folder)
            if path.name.startswith((".", "~$")):
                skipped.append(Skipped(name, "it is hidden"))
                continue
            try:
                mode = path.stat().st_mode
            except OSError as error:
                skipped.append(Skipped(name, _cannot_open(error)))
                continue
            if stat.S_ISDIR(mode):
                real = path.resolve()
                if real in seen or (path.is_symlink() and (real.is_relative_to(folder) or real in folder.parents)):
                    skipped.append(Skipped(name, "it links to a folder inside or above those being read"))
                elif _is_installed(path):
                    skipped.append(Skipped(name, "it holds installed packages or a cache"))
                else:
                    seen.add(real)
                    pending.append(path)
            elif not stat.S_ISREG(mode):
                skipped.append(Skipped(name, "it is not a regular file"))
            elif reason := _reason_to_skip(path):
                skipped.append(Skipped(name, reason))
            else:
                files.append(File(path, name))
    return sorted(files, key=lambda file: file.name), skipped


def _is_installed(folder: Path) -> bool:
    return folder.name in _INSTALLED_FOLDERS or any(os.path.lexists(folder / n) for n in _SIGNS_OF_INSTALLED_FOLDER)


def _reason_to_skip(file: Path) -> str:
    extension = file.suffix.lower()
    if _GENERATED.fullmatch(file.name):
        return "it is a lock file or minified code"
    if extension in SAVE_AS:
        return f"its format is not read (save it as {SAVE_AS[extension]})"
    if extension not in READERS:
        return "it is not a document, a table or source code by its extension"
    if extension in _COULD_LIST_SECRETS and _HOLDS_SECRETS.fullmatch(file.name):
        return "its name says that it holds secrets (rename it to have it read)"
    return ""


def _name_inside(path: Path, folder: Path) -> str:
    # Bytes of a name that are not UTF-8 arrive as lone surrogates, which can be neither stored nor printed.
    return os.fsencode(path.relative_to(folder).as_posix()).decode(errors="backslashreplace")


def _cannot_open(error: OSError) -> str:
    return f"it cannot be opened ({error.strerror or error})"
