import pytest
from llama_index.core import Settings

from tests.support.llms import ScriptedLLM


@pytest.fixture(autouse=True)
def default_llm(monkeypatch):
    monkeypatch.setattr(Settings, "_llm", ScriptedLLM())


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streaming(request):
    return request.param
