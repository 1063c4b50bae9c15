import pytest

from llama_index_crag.chat import Fact, State
from llama_index_crag.chat.conflicts import Clash, find_clashes, read_clashes
from llama_index_crag.chat.follow_ups import after_last_question
from llama_index_crag.graders.local.grader import LocalGrader, judge_within

FROZEN = "How long can the lentil dahl be frozen for?"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("Revenue was 5M.", "Revenue is now 10M.", True),
        ("Revenue was $5 million in 2023.", "In 2023, revenue was $10 million.", True),
        ("The dahl contains sesame.", "The dahl does not contain sesame.", True),
        ("The director is Ada Byron.", "The director is Alan Turing.", True),
        ("Acme was founded in 1998.", "Acme was founded in 2001.", True),
        ("The warranty lasts five years.", "The warranty lasts 3 years.", True),
        ("The warranty lasts five years.", "The warranty lasts 5 years.", False),
        ("The pie has 1200 calories.", "The pie has 1500 calories.", True),
        ("Founded: 1998", "Founded: 2001", True),
        ("Acme was founded in 1998.", "Zenith was founded in 2001.", False),
        ("Revenue grew in 2022.", "Revenue grew in 2023.", False),
        ("Revenue was £5m.", "Revenue was £5 million.", False),
        ("Revenue was 50K.", "Revenue was 50,000.", False),
        ("The cable is 5m long.", "The cable is 5 metres long.", False),
        ("Revenue was 5M.", "Revenue was 5,000,000.", False),
        ("Revenue was 5M in 2022.", "Revenue was 10M in 2023.", False),
        ("Revenue in Q1 was 5M.", "Revenue in Q2 was 10M.", False),
        ("Alpha costs 5 euros.", "Beta costs 10 euros.", False),
        ("The Model 3 costs 5 euros.", "The Model 4 costs 10 euros.", False),
        ("Plan A costs 5 euros.", "Plan B costs 10 euros.", False),
        ("The fish pie has 500 calories.", "The dahl has 400 calories.", False),
    ],
)
def test_what_is_plainly_a_contradiction(old, new, expected):
    kept, fresh = ([Fact(text, text, 0, 1, State.VERIFIED)] for text in (old, new))
    pairs = find_clashes(kept, fresh, [])
    assert any(pair.plain for pair in pairs) is expected


@pytest.mark.models
@pytest.mark.parametrize(
    ("old", "new", "by_rule", "with_judge"),
    [
        ("Employees get 20 days of vacation.", "Employees have 25 vacation days a year.", False, True),
        ("The fee is 5 euros.", "A fee of 10 euros is charged.", False, True),
        ("Employees get 20 days of vacation.", "Employees get 10 days of sick leave.", False, False),
        ("The basic plan costs 5 euros.", "The premium plan costs 10 euros.", False, False),
        ("The warranty lasts two years.", "The warranty lasts 24 months.", False, False),
        ("Revenue was 5M.", "Revenue is now 10M.", True, True),
        ("The dahl contains sesame.", "The dahl does not contain sesame.", True, True),
        ("The director is Ada Byron.", "The director is Alan Turing.", True, True),
    ],
)
def test_the_judge_sees_one_subject_in_other_words(old, new, by_rule, with_judge):
    kept, fresh = ([Fact(text, text, 0, 1, State.VERIFIED)] for text in (old, new))
    pairs = find_clashes(kept, fresh, [])
    assert any(pair.plain for pair in pairs) is by_rule
    assert any(pair.plain for pair in read_clashes(judge_within(LocalGrader()), pairs)) is with_judge


@pytest.mark.models
def test_a_pair_that_the_judge_finds_to_agree_goes_to_no_llm():
    texts = "The cable is 5m long.", "The cable is 5 metres long."
    pairs = find_clashes(*([Fact(text, text, 0, 1, State.VERIFIED)] for text in texts), [])
    assert (len(pairs), read_clashes(judge_within(LocalGrader()), pairs)) == (1, [])


def test_like_lines_of_two_products_are_none():
    pie = Fact("Calories: 500", "pie", 0, 1, State.VERIFIED, ("pie",))
    assert not Clash(pie, Fact("Calories: 400", "dahl", 0, 1, State.VERIFIED, ("dahl",)), True).plain
    assert Clash(pie, Fact("Calories: 400", "menu", 0, 1, State.VERIFIED, ("pie",)), True).plain


@pytest.mark.parametrize(
    ("message", "question"),
    [
        ("Does it contain sesame?", f"{FROZEN} Does it contain sesame?"),
        ("What about the fish pie?", f"{FROZEN} What about the fish pie?"),
        ("What time is it in London?", f"{FROZEN} What time is it in London?"),
        ("When do you deliver?", "When do you deliver?"),
    ],
)
def test_without_an_llm_no_word_of_a_follow_up_changes(message, question):
    assert after_last_question(message, ["Who cooks?", FROZEN, "And then?"]) == question
