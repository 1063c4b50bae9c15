import pytest
from llama_index.core import VectorStoreIndex
from llama_index.core.query_engine import CitationQueryEngine
from llama_index.core.schema import TextNode

from llama_index_crag import Verdict, cited_spans, correction_of
from llama_index_crag.errors import NoCorrectionError
from tests.support.nodes import node
from tests.support.parts import BAD, GOOD, QUESTION
from tests.support.responses import ask

LAST = "The dahl  contains sesame seeds […] too, crème aside."
FILLER = " ".join(f"Van number {n} leaves the depot early on every working day." for n in range(12))
TEXT = f"{FILLER}\n\n{GOOD}\n\n{FILLER.replace('Van', 'Bus')}\n\n{LAST}"


def cite(mode, index, corrector, **options):
    return ask(mode, CitationQueryEngine.from_args(index, node_postprocessors=[corrector], **options), QUESTION)[0]


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("size", [12, 512])
def test_a_citation_leads_to_exact_characters(mode, streaming, size, corrector):
    index = VectorStoreIndex([TextNode(text=TEXT)])
    response = cite(mode, index, corrector, citation_chunk_size=size, citation_chunk_overlap=0, streaming=streaming)
    assert correction_of(response).verdict is Verdict.CORRECT
    assert (len(response.source_nodes) > 1) == (size == 12)
    covered = set()
    for source in response.source_nodes:
        spans = cited_spans(source, index.docstore.get_node(source.metadata["crag"]["source_id"]))
        quoted = " ".join(TEXT[start:end] for start, end in spans)
        assert quoted.replace("[…]", "").split() == source.text.replace("[…]", "").split()[2:]
        covered.update(at for span in spans for at in range(*span))
    assert {TEXT.index(GOOD), TEXT.index(LAST), len(TEXT) - 1} <= covered
    assert len(covered) < len(TEXT) / 2


def test_a_notice_quotes_nothing(mode, indexes, corrector):
    response = cite(mode, indexes["vans"], corrector)
    assert correction_of(response).refused
    assert [cited_spans(source, "") for source in response.source_nodes] == [[]]


def test_the_wrong_original_or_source_is_an_error(indexes, corrector):
    (source,) = cite("sync", indexes["meals"], corrector).source_nodes
    assert cited_spans(source, GOOD) == [(0, len(GOOD))]
    with pytest.raises(ValueError, match="not at its spans"):
        cited_spans(source, BAD)
    with pytest.raises(NoCorrectionError):
        cited_spans(node(GOOD), GOOD)
