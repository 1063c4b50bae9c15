import pytest

from llama_index_crag.sources import keywords


@pytest.fixture
def patient(monkeypatch):
    """Queries wait for every build of a keyword index, however busy the machine is."""
    monkeypatch.setattr(keywords, "_LONGEST_WAIT", 120.0)
    monkeypatch.setattr(keywords, "_QUICK_BUILD", 120.0)
