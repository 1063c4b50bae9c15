import pytest

from llama_index_crag import DEFAULT_REFUSAL as R
from llama_index_crag.answer.refusal import may_become_refusal
from llama_index_crag.answer.reply import Reply
from llama_index_crag.correction.late_search import Gap

ACCUMULATED = "Response 1: {}\n---------------------\nResponse 2: {}"
TOTAL, PARTIAL = Gap(is_total=True), Gap(is_total=False)


def gap_of(text, refusal=R):
    reply = Reply([refusal], has_gap_rule=False)
    reply.add(text, is_last=True)
    return reply.gap


@pytest.mark.parametrize(
    "answer",
    [
        R,
        f' "{R.upper()}"\n',
        R[:-1],
        f"I'm sorry, but {R}",
        f"<think>It is not there, but let me look again.</think>\n{R}",
        f"I apologize, but {R}",
        f"{R} The context mentions a supplier of sesame, but not the dahl.",
        "I could not find the answer to that in the available sources.",
        f"Based on the provided context, {R}",
        R.replace("could not", "couldn't"),
        R.replace("could not", "couldn\u2019t"),
    ],
)
def test_a_refusal_is_known_and_held_back_to_its_end(answer):
    assert gap_of(answer) == TOTAL
    reply = Reply([R], has_gap_rule=False)
    for character in answer:
        reply.add(character)
        assert reply.is_undecided, reply.text


@pytest.mark.parametrize(
    "answer",
    [
        f"The provided context does not mention the dahl. Therefore, {R}",
        f"The price is not mentioned in the passages. {R}",
        ACCUMULATED.format(R, R),
        "",
    ],
)
def test_other_replies_that_answer_nothing(answer):
    assert gap_of(answer).is_total


@pytest.mark.parametrize(
    "answer",
    [
        f"It has sesame. As for nuts: {R}",
        f"{R} However, it has sesame.",
        f"{R} However, it does not contain sesame.",
        f"{R} The sheets cover only soups.",
    ],
)
def test_a_refusal_with_more_to_say_answers_in_part(answer):
    assert gap_of(answer) == PARTIAL


@pytest.mark.parametrize(
    "answer",
    [
        "Yes.",
        "The context does not mention nuts. It has sesame.",
        ACCUMULATED.format(R, "Yes"),
        f"<think>{R}</think>It has sesame.",
    ],
)
def test_answers(answer):
    assert gap_of(answer) is None


@pytest.mark.parametrize(
    ("refusal", "answer"),
    [
        ("This is not covered by our policy.", "This is covered by our policy."),
        ("Das ist nicht durch unsere Police gedeckt.", "Das ist durch unsere Police gedeckt."),
        ("I cannot say.", "I can say."),
    ],
)
def test_a_refusal_without_its_negation_is_an_answer(refusal, answer):
    assert (gap_of(refusal, refusal), gap_of(answer, refusal)) == (TOTAL, None)


@pytest.mark.parametrize(
    "beginning",
    ["Yes", "It", "In a", "I could do", "The dahl", "5", "<b>Yes", "The context says", "<think>Hm.</think>Yes"],
)
def test_an_answer_is_known_by_its_first_different_word(beginning):
    assert not may_become_refusal(beginning, [R])


@pytest.mark.parametrize(("said", "refusal"), [("I can't say.", "I cannot say."), ("I don't know.", "I do not know.")])
def test_a_negation_has_several_spellings(said, refusal):
    assert all(may_become_refusal(said[:end], [refusal]) for end in range(len(said)))
    assert gap_of(said, refusal) == gap_of(refusal, said) == TOTAL


def test_a_short_refusal_must_stand_alone():
    assert gap_of("no.", "No") == gap_of("見つかりません。", "見つかりません") == TOTAL
    assert gap_of("No, it has no sesame.", "No") is None
    assert not may_become_refusal("No, it", ["No"])


@pytest.mark.parametrize("opening", ["I cannot", "I can't", "I was unable to", "I'm not able to"])
def test_any_way_to_say_could_not_is_a_refusal(opening):
    assert gap_of(R.replace("I could not", opening)) == TOTAL
