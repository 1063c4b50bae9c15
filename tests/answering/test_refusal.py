import pytest

from llama_index_crag.answering.refusal import DEFAULT_REFUSAL as R
from llama_index_crag.answering.refusal import is_refusal

ACCUMULATED = "Response 1: {}\n---------------------\nResponse 2: {}"


@pytest.mark.parametrize(
    "answer",
    [
        R,
        f' "{R.upper()}"\n',
        R[:-1],
        f"I'm sorry, but {R}",
        f"{R} The sheets cover only soups.",
        ACCUMULATED.format(R, R),
    ],
)
def test_refusals(answer):
    assert is_refusal(answer, R)


@pytest.mark.parametrize(
    "answer",
    ["Yes.", "", f"It has sesame. As for nuts: {R}", f"{R} However, it has sesame.", ACCUMULATED.format(R, "Yes")],
)
def test_answers(answer):
    assert not is_refusal(answer, R)


def test_a_short_refusal_must_stand_alone():
    assert is_refusal("no.", "No")
    assert not is_refusal("No, it has no sesame.", "No")
    assert is_refusal("見つかりません。", "見つかりません")
