import random

import pytest

from llama_index_crag.graders.local.score import is_echo, without_echo

SESAME = "Does the dahl contain sesame?"
OPENS = "When does the farm shop open?"


@pytest.mark.parametrize(
    ("question", "text"),
    [
        (SESAME, SESAME),
        (SESAME, f"{SESAME} " * 5),
        (SESAME, "does the dahl contain sesame"),
        (SESAME, f"Question: {SESAME}\nAnswer:"),
        (SESAME, "dahl sesame contain dahl sesame contain"),
        (SESAME, "Keywords: dahl, sesame, contain."),
        (SESAME, "Dahl\nSesame\nContain"),
        (SESAME, "dahl sesame " * 20 + "best"),
        (OPENS, "The farm shop opens."),
        ("扁豆汤含有芝麻吗？", "扁豆汤含有芝麻吗？扁豆汤含有芝麻吗？"),
    ],
)
def test_a_repetition_is_an_echo(question, text):
    assert is_echo(question, text)


@pytest.mark.parametrize(
    ("question", "text"),
    [
        (SESAME, "The dahl contains sesame."),
        (SESAME, "The dahl does not contain sesame."),
        (SESAME, "The dahl contains\nsesame."),
        (SESAME, "# Dahl\nIt is made with tahini."),
        ("Do cats purr?", "Cats purr."),
        (OPENS, "The farm shop opens in May."),
        ("Which is larger, Paris or Lyon?", "Paris is larger than Lyon."),
        ("扁豆汤含有芝麻吗？", "扁豆汤含有芝麻。"),
        (SESAME, ""),
        ("What is John Blake Jr.'s job?", "John Blake Jr.\nJohn Blake Jr. (born 1947) was a violinist."),
        ("Who built the Great Western Railway?", "Great Western Railway\nBrunel was its engineer."),
        (SESAME, "A question."),
    ],
)
def test_a_statement_stays(question, text):
    assert without_echo(question, text) == text
    assert not is_echo(question, text)


def test_an_faq_entry_keeps_its_answer():
    text = f"{SESAME} No."
    assert without_echo(SESAME, text) == " " * len(SESAME) + " No."
    assert not is_echo(SESAME, text)


def test_offsets_never_move():
    rng = random.Random(0)
    for _ in range(300):
        text = "".join(rng.choices([SESAME, "dahl ", "ß", "İ", "\n", ". ", "?", "lentils ", " "], k=rng.randrange(12)))
        assert all(new in (old, " ") for old, new in zip(text, without_echo(SESAME, text), strict=True))
