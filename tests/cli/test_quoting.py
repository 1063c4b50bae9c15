import pytest
from llama_index.core.schema import NodeWithScore, TextNode

from llama_index_crag import Correction, Verdict
from llama_index_crag.cli.quoting import nodes_to_quote
from llama_index_crag.correction.record import NodeGrade
from tests.support.nodes import node

CORRECT, AMBIGUOUS, INCORRECT = Verdict.CORRECT, Verdict.AMBIGUOUS, Verdict.INCORRECT
HEADER = "| Depot | Vans |\n| --- | --- |\n"
TABLE = [(HEADER + "| York | 3 |\n| Bath | 4 |", INCORRECT), (HEADER + "| Leeds | 14 |\n| Hull | 2 |", CORRECT)]


@pytest.mark.parametrize(
    ("question", "evidence", "expected"),
    [
        ("What is the late fee?", [("Parking is 12 euros.", AMBIGUOUS), ("The late fee is 3%.", CORRECT)], [1]),
        (
            "What is the fee, and is parking free?",
            [("Parking is 12 euros.", AMBIGUOUS), ("A fee: 3%.", CORRECT)],
            [1, 0],
        ),
        ("What is the late fee?", [("Fees are listed.", AMBIGUOUS), ("We open at 8.", INCORRECT)], [0]),
        ("What is the late fee?", [("The late fee is 3%.", CORRECT), ("This was not graded.", None)], [0, 1]),
        (
            "What must I bring?",
            [("Bring these:\n1. A pen\n2. A map", CORRECT), ("3. A hat\n4. Tea", INCORRECT)],
            [0, 1],
        ),
        ("Which depot has the most vans?", TABLE, [1, 0]),
        ("How many vans does the Leeds depot have?", TABLE, [1]),
        ("How many vans do Leeds and York have?", TABLE, [1, 0]),
    ],
)
def test_only_what_matters_is_quoted(question, evidence, expected):
    nodes = tuple(NodeWithScore(node=TextNode(id_=str(at), text=text)) for at, (text, _) in enumerate(evidence))
    grades = tuple(NodeGrade(str(at), verdict=verdict, kept=len(text)) for at, (text, verdict) in enumerate(evidence))
    correction = Correction(question, CORRECT, CORRECT, 0.9, nodes=nodes, grades=grades)
    assert [int(node.node_id) for node in nodes_to_quote(correction)] == expected


@pytest.mark.models
def test_a_small_folder_is_not_quoted_whole(crag, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    notes = {"budget": "The marketing budget is 1.25 million euros.", "parking": "Parking costs 12 euros a day."}
    for name, text in notes.items():
        (folder / f"{name}.txt").write_text(text)
    answer = crag("ask", folder, "What is the marketing budget?", "--no-llm", "--json").json
    assert (answer["answer"], [source["file"] for source in answer["sources"]]) == (notes["budget"], ["budget.txt"])


def test_the_chunks_of_a_file_go_together_and_in_order():
    places = [("b", 2), ("a", 1), ("b", 0), ("a", 0)]
    nodes = tuple(node("Some text.", file_digest=file, chunk=chunk) for file, chunk in places)
    quoted = nodes_to_quote(Correction("How?", CORRECT, CORRECT, 0.9, nodes=nodes))
    assert [tuple(each.metadata.values()) for each in quoted] == [("b", 0), ("b", 2), ("a", 0), ("a", 1)]
