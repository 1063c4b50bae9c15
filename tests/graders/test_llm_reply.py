import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_index_crag.graders.llm_reply import read_reply
from llama_index_crag.runtime.llm_caller import Reply

BOTH = '[{"id": "P1", "score": 0.9}, {"id": "P2", "score": 0.1}]'


def scores(reply, count=2, is_cut=False):
    return [mark.score for mark in read_reply(Reply(reply, is_cut=is_cut), "the prompt", count)]


@pytest.mark.parametrize(
    "reply",
    [
        BOTH,
        f'Here\'s what I think: "see below\n```json\n{{"grades": {BOTH}}}\n```\nHope that helps {{',
        f'<think>{{"id": "P1", "score": 0}}</think>{BOTH}',
        f'{{"id": "P1", "score": 0}}</think>{BOTH}',
        '[{"id": 2, "score": "0.1"}, {"id": "1", "score": 0.9}, {"id": 7, "score": 55}]',
        "[{'id': 'P1', 'score': .9,}, {id: P2, Score: 0.1},]",
        '{"P2": 0.1, "P1": 0.9}',
        '{"P1": {"score": 0.9}, "Passage 2": {"score": 0.1}}',
        '{"id":1,"score":9}\n{"id":2,"score":1}',
        'P1 is good:\n{"id":1,"score":0.9}\nP2 isn\'t:\n```json\n{"id":2,"score":0.1}\n```',
        '[{"id":1,"score":90},{"id":2,"score":10}]',
        '[{"id":1,"score":"90%"},{"id":2,"score":"1/10"}]',
        '[{"id":1,"reason":"says {\\"id\\": 2, \\"score\\": 1}","score":0.9},{"id":2,"score":0.1}]',
        f"I looked at the <passage> tags.\n{BOTH}",
        '[{"id":1,"reason":"answers the <question>","score":0.9},{"id":2,"score":0.1}]',
        '[{"id":"<P1>","score":0.9},{"id":"P<2>","score":0.1}]',
        "P1: 0.9\nP2: 0.1\nP2 is about another product.",
        "| id | reason | score |\n|--|--|--|\n| P1 | states it | 0.9 |\n| P2 | no | 0.1 |",
        "P2: 0.1 - off topic\nP1: 0.9 (states it)",
        "1. **Passage 1**: score: 0.9, reason: fine\n2. **Passage 2**: score: 0.1",
        "- id: P1\n  score: 0.9\n- id: P2\n  score: 0.1",
        "| id | score |\n|---|---|\n| P1 | 0.9 |\n| P2 | 0,1 |",
    ],
)
def test_what_models_write_is_read_by_id(reply):
    assert scores(reply) == [0.9, 0.1]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Yes.", [0.9, 0.9]),
        ("**No**", [0, 0]),
        ("No.\n\nNone of the passages say so.", [0, 0]),
        ("No, there is no mention of it.", [0, 0]),
        ("1. Yes\n2. No", [0.9, 0]),
        ('[{"id":1,"relevant":true},{"id":2,"relevant":false}]', [0.9, 0]),
        ('[{"id":2,"score":0.1}]', [None, 0.1]),
        ('[{"id":1,"score":0.9},{"id":2,"score":0', [0.9, None]),
        ('[{"id":1,"score":0.9},{"id":2,"score":7}]', [0.9, None]),
        ('[{"id":1,"score":0.9},{"id":1,"score":0.2},{"id":2,"score":0}]', [None, 0]),
        ("P1: 0.9\nP2: no idea", [0.9, None]),
    ],
)
def test_words_and_partial_replies(reply, expected):
    assert scores(reply) == expected


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "No idea.",
        "Yes\nNo",
        "No, but the second does.",
        "0.9",
        "[0.9, 0.1]",
        '[{"score": 0.9}, {"score": 0.1}]',
        '[{"id":0,"score":0.9},{"id":1,"score":0.1}]',
        '[{"id":1,"score":4},{"id":2,"score":1}]',
        '[{"id":1,"score":NaN},{"id":2,"score":-1}]',
        '[{"id":1,"score":null},{"id":2,"score":"0.2-0.8"}]',
        "1. 20 minutes in the oven\n2. No sesame is used",
        f"<think>perhaps {BOTH}",
    ],
)
def test_nothing_is_guessed(reply):
    assert scores(reply) == [None, None]


@pytest.mark.parametrize("reply", ["0.8", '{"score": 0.8}', "Score: 0.8"])
def test_a_single_passage_needs_no_id(reply):
    assert scores(reply, 1) == [0.8]


@pytest.mark.parametrize(
    "reply",
    [
        '{"grades":[{"id":1,"score":0.9},{"id":2,"score":0',
        '[{"id":1,"score":0.9},{"id":2,"score":0.1,"reason":"cut sh',
        "P1: 0.9\nP2: 0",
    ],
)
def test_a_cut_replys_last_entry_is_dropped(reply):
    assert scores(reply, is_cut=True) == [0.9, None]


def test_nested_lists_are_read():
    reply = '{"grades":[{"id":1,"score":0.5,"keep":["[1]","[3]"]},{"id":2,"score":0.5}],"together":[["P1","P2"]]}'
    first, second = read_reply(Reply(reply), "the prompt", 2)
    assert (first.keep, first.together, second.together) == ({1, 3}, True, True)


@pytest.mark.parametrize("unit", ["{", '{"a":"', "{a:[", "<think>", "<passage", "1", " ", "{a ", "{a:'\\", "P1: 1\n"])
def test_a_runaway_reply_ends(unit):
    assert scores(unit * 20_000)[1] is None


@given(st.lists(st.sampled_from([*"{}[]\"':,\n\\ ", "id", "score", "P1", "1", "0.5", "/0", "yes", "keep", "together"])))
def test_any_reply_gives_scores_in_range(parts):
    assert all(score is None or 0 <= score <= 1 for score in scores("".join(parts)))
