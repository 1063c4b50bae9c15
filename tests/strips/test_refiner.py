import random
from itertools import pairwise

import pytest
from llama_index.core.utils import get_tokenizer

from llama_index_crag.strips import GAP, Kept, Passage, Refiner, recompose, score_by_overlap
from llama_index_crag.verdict import Verdict

SHOP = "Shops open at nine. Refunds take ten days. Parking is free."


def good(text, **options):
    return Passage(text, score=0.9, verdict=Verdict.CORRECT, **options)


def bad(text, score=0.1, **options):
    return Passage(text, score=score, verdict=Verdict.INCORRECT, **options)


def marking(word):
    return lambda passages: [[float(word in p.text[a:b]) for a, b in p.strips] for p in passages]


def never(passages):
    raise AssertionError("Nothing needed scoring.")


def refined(passages, score, refiner=None, **options):
    refiner = refiner or Refiner(unit="sentence")
    kept = refiner.fit(passages, refiner.choose(passages, score, **options))
    return [recompose(p.text, k.spans) for p, k in zip(passages, kept, strict=True)]


@pytest.mark.parametrize(
    ("text", "word", "expected"),
    [
        (SHOP, "Refunds", "[…] Refunds take ten days. […]"),
        ("|a|b|\n|-|-|\n|x|1|\n|y|2|\n|z|3|", "y", "|a|b|\n|-|-|\n[…]\n|y|2|\n[…]"),
        ("Free from:\n- nuts\n- milk", "milk", "Free from:\n[…]\n- milk"),
        ("Hot. Free from:\n- nuts\n- milk\n\nEat.", "Free", "[…] Free from:\n- nuts\n- milk\n[…]"),
        ("# Dahl\nMild. Vegan.\n# Pie\nHot.", "Vegan", "# Dahl\n[…] Vegan.\n[…]"),
        ("# Dahl\nMild. Vegan.\n# Pie\nHot.", "Dahl", "# Dahl\nMild. Vegan.\n[…]"),
        ("We refund. However, not food. Call us.", "refund", "We refund. However, not food. […]"),
        ("We refund. Sale items are excluded. Call.", "refund", "We refund. Sale items are excluded. […]"),
        ("We refund. Food doesn't qualify. Call.", "refund", "We refund. Food doesn't qualify. […]"),
        ("We refund. This excludes food. Call.", "refund", "We refund. This excludes food. […]"),
        ("We refund. Food is an exception. Call.", "refund", "We refund. Food is an exception. […]"),
        (
            "We refund. But not tea. Also excluded: jam. Call.",
            "refund",
            "We refund. But not tea. Also excluded: jam. […]",
        ),
        ("We refund. Exceptions:\n- tea\n- jam\n\nCall.", "refund", "We refund. Exceptions:\n- tea\n- jam\n[…]"),
        ("Rain fell. Ada came. The inn was full. She left.", "left", "[…] Ada came. The inn was full. She left."),
        ("Call us. We refund. Except food.", "food", "[…] We refund. Except food."),
        ("Rain fell. Ada came. She sat. Her tea cooled.", "tea", "[…] Ada came. She sat. Her tea cooled."),
        ("Hot. Is delivery free? Only in town. Bye.", "delivery", "[…] Is delivery free? Only in town. […]"),
    ],
)
def test_meaning_is_kept(text, word, expected):
    assert refined([good(text)], marking(word)) == [expected]


def test_whole_passages_are_not_scored():
    assert Refiner().choose([Passage(" A. B ")], never) == [Kept(((0, 6),))]
    assert refined([bad(SHOP)], never, Refiner(trim=False)) == [SHOP]


def test_picks_and_answer():
    passages = [good(SHOP, picks=((0, 4),), answer=(54, 58)), bad(SHOP, picks=())]
    assert refined(passages, never) == ["Shops open at nine. […] Parking is free.", ""]
    assert refined([good(SHOP, picks=())], marking("Shops")) == ["Shops open at nine. […]"]


def test_the_best_passage_never_vanishes():
    assert refined([bad(SHOP), good(SHOP)], marking("absent")) == ["", SHOP]


def test_a_broad_request_drops_only_what_is_beside_the_point():
    passages = [good(SHOP), bad("Allergen: nuts. Hot."), bad(SHOP)]
    assert refined(passages, never, lightly=True, subjects=["allergens"]) == [SHOP, "Allergen: nuts. Hot.", ""]
    assert refined(passages, never, lightly=True)[2] == SHOP


@pytest.mark.parametrize(
    ("question", "passage", "kept"),
    [
        ("How long do refunds take?", good(SHOP), [False, True, False]),
        ("When is my money returned?", good(SHOP), [True, True, True]),
        ("How long do refunds take?", bad(SHOP), [False, True, False]),
        ("Are refunds paid in cash?", bad(SHOP), [False, False, False]),
        ("退款期限？", good("商店九点开门。退款期限是十天。停车免费。"), [False, True, False]),
    ],
)
def test_overlap(question, passage, kept):
    assert [score >= 0.5 for score in score_by_overlap(question, [passage])[0]] == kept


def test_the_budget_goes_to_the_best_and_then_the_earliest():
    assert refined([bad(SHOP), good(SHOP), good(SHOP)], never, Refiner(False, 16)) == ["", SHOP, ""]


def test_a_budget_keeps_a_rule_with_its_exception_or_neither():
    text = "Call us. We refund. However, food that has been opened or heated cannot be sent back to us."
    assert refined([good(text)], never, Refiner(False, 12)) == ["Call us. […]"]


def test_a_strip_too_long_is_cut_at_a_word():
    assert refined([good("one two three four five six seven")], never, Refiner(False, 4)) == [f"one two three {GAP}"]


@pytest.mark.parametrize(
    "options", [{"max_tokens": 0}, {"max_tokens": 1.5}, {"max_tokens": True}, {"trim": "no"}, {"unit": "word"}]
)
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Refiner(**options)


def test_a_scorer_that_miscounts_is_named():
    with pytest.raises(ValueError, match="score_strips"):
        Refiner().choose([good(SHOP)], lambda passages: [[1.0]])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_properties(seed):
    rng = random.Random(seed)
    pieces = "It |However, |word |Dr. |end. |. |?|\n|\n\n|\r\n|- |1. |2. |# |```|Key: |    |\t|字。|---|<|endoftext|>"
    pieces = [*pieces.split("|"), "|", "<|endoftext|>"]
    for _ in range(200):
        passages = [rng.choice([good, bad, Passage])("".join(rng.choices(pieces, k=rng.randrange(40)))) for _ in "abc"]
        for p in passages:
            assert all(a[0] < a[1] <= b[0] for a, b in pairwise(p.strips))
            assert "".join("".join(p.text[a:b] for a, b in p.strips).split()) == "".join(p.text.split())
        refiner = Refiner(max_tokens=rng.randint(1, 60))
        chosen = refiner.choose(passages, lambda ps: [[rng.random() for _ in p.strips] for p in ps])
        kept = refiner.fit(passages, chosen)
        texts = [recompose(p.text, k.spans) for p, k in zip(passages, kept, strict=True)]
        assert sum(len(get_tokenizer()(text)) for text in texts) <= refiner.max_tokens
        assert any(texts) or refiner.max_tokens < 8 or not any(k.spans for k in chosen)
        for p, k, text in zip(passages, kept, texts, strict=True):
            assert all(a[1] < b[0] for a, b in pairwise(k.spans))
            assert all(p.text[a:b] in text for a, b in k.spans)
