import shutil
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[1] / "readers" / "samples"


@pytest.mark.models
@pytest.mark.parametrize(
    ("question", "answer", "source"),
    [
        ("How many days of leave do staff get?", "25 days", "Staff handbook (handbook.docx): Article 1 Leave"),
        ("How many vans does the Leeds depot have?", "| Leeds | 14 |", "prices (prices.xlsx, sheet Depots)"),
        ("What did Sales spend in Q1?", "$1,200", "roadmap (roadmap.pptx, slide 3): Budget"),
    ],
)
def test_the_source_says_where_the_answer_stands(crag, tmp_path, question, answer, source):
    folder = shutil.copytree(SAMPLES, tmp_path / "documents")
    (folder / "broken.docx").write_bytes(b"PK\x03\x04")
    result = crag("ask", folder, question, "--no-llm")
    assert answer in result.out and source in result.out
    assert "broken.docx: it is damaged" in result.err
