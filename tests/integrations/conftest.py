import pytest
from llama_index.core import MockEmbedding, Settings, VectorStoreIndex
from llama_index.core.schema import TextNode

from llama_index_crag import CorrectivePostprocessor, CorrectiveQueryEngine, Refiner
from tests.support.llms import ScriptedLLM
from tests.support.parts import BAD, GOOD, WordGrader


@pytest.fixture(autouse=True)
def llm(monkeypatch):
    llm = ScriptedLLM("It does.")
    monkeypatch.setattr(Settings, "_llm", llm)
    monkeypatch.setattr(Settings, "_embed_model", MockEmbedding(embed_dim=4))
    return llm


@pytest.fixture
def corrector():
    """It trims by sentence, so that even these short texts get gaps."""
    return CorrectivePostprocessor(WordGrader(), refiner=Refiner(unit="sentence"))


@pytest.fixture
def indexes():
    """One index that answers the question and one that does not."""
    return {name: VectorStoreIndex([TextNode(text=text)]) for name, text in {"meals": GOOD, "vans": BAD}.items()}


@pytest.fixture(params=["engine", "streaming engine", "postprocessor"])
def engines(request, indexes, corrector):
    if request.param == "postprocessor":
        return {name: index.as_query_engine(node_postprocessors=[corrector]) for name, index in indexes.items()}
    streaming = request.param == "streaming engine"
    return {name: CorrectiveQueryEngine.from_index(i, corrector, streaming=streaming) for name, i in indexes.items()}
