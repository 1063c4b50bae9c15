"""Where the package keeps what it can rebuild."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_dir() -> Path:
    """`CRAG_CACHE_DIR` if set, else a folder in the user's cache. It is not created here."""
    chosen = os.environ.get("CRAG_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else user_cache_path("llama-index-crag", appauthor=False)
