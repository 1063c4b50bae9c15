import ast
import json
import re
import runpy
from pathlib import Path

import pytest

from tests.support.api import supported_names
from tests.support.servers import FakeOpenAI

pytestmark = pytest.mark.models

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(capsys):
    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def openai(monkeypatch):
    with FakeOpenAI("A written answer.") as server:
        monkeypatch.setenv("OPENAI_API_KEY", "sk-test-key")
        monkeypatch.setenv("OPENAI_API_BASE", server.url)
        yield server


def test_three_verdicts(run):
    out = run("three_verdicts.py")
    assert re.findall(r"^== (\w+)", out, re.MULTILINE) == ["Correct", "Ambiguous", "Incorrect"]
    assert "contains sesame and mustard" in out
    assert re.search(r"^Found by looking deeper, from lemon tart: .*wheat and almonds", out, re.MULTILINE)


def test_postprocessor(run, openai):
    assert run("postprocessor.py").startswith("A written answer.")
    [prompt] = openai.prompts
    assert "three months" in prompt and "risotto" not in prompt


def test_engine_with_fallback(run, openai):
    out = run("engine_with_fallback.py")
    assert "A written answer.\nProduct sheets: incorrect. After the fallback: correct." in out
    first, second = openai.prompts
    assert "310 calories" in first and "beef burrito" in second


def imported_names(path):
    code = path.read_text("utf-8")
    if path.suffix == ".ipynb":
        code = "\n".join("".join(cell["source"]) for cell in json.loads(code)["cells"] if cell["cell_type"] == "code")
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_the_examples_import_only_the_supported_api():
    """People copy them."""
    paths = [*EXAMPLES.rglob("*.py"), *EXAMPLES.rglob("*.ipynb")]
    used = {name for path in paths for name in imported_names(path) if name.startswith("llama_index_crag")}
    assert "llama_index_crag.sources.TavilySource" in used  # The service was read too.
    modules = {name.rpartition(".")[0] for name in supported_names()}
    assert used - supported_names() - modules == set()
