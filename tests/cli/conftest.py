import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from llama_index_crag.cli import main


@pytest.fixture
def crag(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, from the examples folder, with an index of its own."""
    monkeypatch.setenv("CRAG_INDEX_DIR", str(tmp_path / "indexes"))
    monkeypatch.chdir(Path(__file__).parents[2] / "examples")
    for name in ("OPENAI_BASE_URL", "CRAG_DEBUG"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, json=json.loads(out) if out.startswith("{") else None)

    return run
