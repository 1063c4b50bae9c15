import asyncio
import gc
import os

import pytest
from hypothesis import settings

# Before any test module can import ONNX Runtime.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """What has been imported stays, and a `gc.collect()` that searched it all would take most of a second."""
    gc.freeze()


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    """A developer's own keys must never send a test to a live service."""
    for name in ("OPENAI_API_KEY", "OPENAI_API_BASE", "OPENAI_BASE_URL", "TAVILY_API_KEY", "QDRANT_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("CRAG_WIKI_CONTACT", raising=False)


@pytest.fixture(params=["sync", "async"])
def call(request):
    """`call(obj, "grade", ...)` runs `obj.grade(...)` in one mode and `obj.agrade(...)` in the other."""

    def run(obj, method, *args, **kwargs):
        if request.param == "sync":
            return getattr(obj, method)(*args, **kwargs)
        return asyncio.run(getattr(obj, f"a{method}")(*args, **kwargs))

    run.mode = request.param
    return run


@pytest.fixture(params=["sync", "async"])
def mode(request):
    return request.param
