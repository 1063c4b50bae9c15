import re
import runpy
from pathlib import Path

import pytest

from llama_index_crag.engine import DEFAULT_REFUSAL
from tests.support.servers import FakeOpenAI

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("CRAG_INDEX_DIR", str(tmp_path))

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


def test_postprocessor(run, openai):
    assert run("postprocessor.py").startswith("A written answer.")
    [prompt] = openai.prompts
    assert "three months" in prompt and "risotto" not in prompt


def test_engine_with_fallback(run, openai):
    out = run("engine_with_fallback.py")
    assert "A written answer.\nProduct sheets: incorrect. After the fallback: correct." in out
    assert DEFAULT_REFUSAL in out
    [prompt] = openai.prompts
    assert "310 calories" in prompt
