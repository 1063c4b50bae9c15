import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_index_crag.runtime.llm_caller import LLMCaller
from llama_index_crag.sources.query import keywords_of, reformulations, rewrite_by_rule, rewrite_query
from llama_index_crag.text.words import STOP_WORDS
from tests.support.llms import ScriptedLLM, run

QUESTION = "Which Nordvik X-200 ovens are not sold in the U.S. after 2019?"
CHATTER = " ".join(f"We talked about it {'again and ' * n}again over lunch." for n in range(12))


@pytest.mark.parametrize("message", [QUESTION, f"Hi, could you please tell me\n{QUESTION} Thanks!"])
def test_only_courtesies_go(message):
    assert rewrite_by_rule(message) == QUESTION


@pytest.mark.parametrize(
    "question", ["Hello Kitty was created by whom?", "Who sang Thank You", "Please Please Me year"]
)
def test_names_that_look_like_courtesies_stay(question):
    assert rewrite_by_rule(question) == question


@pytest.mark.parametrize("layout", ["{q} {c}", "{c} {q}", "{c} {q} {c}"])
def test_a_long_message_keeps_its_question_and_names(layout):
    query = rewrite_by_rule("I own a Brandt K7. " + layout.format(q=QUESTION, c=CHATTER))
    assert QUESTION in query and "Brandt K7" in query and len(query) <= 400


@pytest.mark.parametrize(
    ("question", "keywords"),
    [
        ("When did The Who form?", "The Who form"),
        ("when did the who form", "the who form"),
        ("The Who's first album", "The Who first album"),
        ("Who wrote It?", "wrote It"),
        ("Is C++ faster than C#, or Node.js?", "C++ faster C# Node.js"),
        ("Who founded AT&T and AC/DC?", "founded AT&T AC/DC"),
        ("Why didn’t O’Brien fight in World War I?", "O'Brien fight World War I"),
        ("I'm lost. Can I take vitamin A with 1,000 mg of iron?", "lost take vitamin A 1,000 mg iron"),
        ("What does the WHO do in the U.S.?", "the WHO U.S"),
        ('intitle:"tahini" -storage* !jar a&&b +lid ~oil', "intitle tahini storage jar b lid oil"),
        ("Who are you?", "Who are you"),
        ("भारत की राजधानी", "भारत की राजधानी"),
    ],
)
def test_keywords_keep_their_subject_and_hold_no_search_syntax(question, keywords):
    assert keywords_of(question, STOP_WORDS) == keywords.split()


def test_a_further_query_keeps_a_name_made_of_function_words(mode):
    queries = run(mode, lambda calls: reformulations(calls, "When did The Who form?", [], [], None))
    assert queries == ["The Who form"]


def test_the_llms_query_comes_first_then_the_names_that_were_found_then_the_keywords(mode):
    question, found = "When was the supplier of the dahl founded?", ["The supplier of the dahl is Otter Mill."]
    llm = LLMCaller(ScriptedLLM("Otter Mill history"))
    queries = run(mode, lambda calls: reformulations(calls, question, [question], found, llm))
    assert queries == ["Otter Mill history", "Otter Mill founded", "supplier dahl founded"]


def test_a_word_keeps_its_joiner_and_loses_control_characters():
    assert rewrite_by_rule("می\u200cخواهم\x1b\nبدانم") == "می\u200cخواهم بدانم"


def test_a_run_on_sentence_is_cut_at_words_and_keeps_its_end():
    words = rewrite_by_rule("background " * 200 + "who built Petra").split()
    assert set(words) == {"background", "who", "built", "Petra"}


@given(st.text(), st.integers(1, 100))
def test_any_query_is_one_line_within_the_limit(text, times):
    query = rewrite_by_rule(text * times)
    assert len(query) <= 400 and "\n" not in query


@pytest.mark.parametrize(
    "reply", ['"Nordvik ovens"', "<think>hm</think>Query: Nordvik ovens", "Here:\n```\nNordvik ovens\n```"]
)
def test_the_llms_query_is_unwrapped(call, reply):
    assert (
        run(call.mode, lambda calls: rewrite_query(calls, QUESTION, LLMCaller(ScriptedLLM(reply)))) == "Nordvik ovens"
    )


@pytest.mark.parametrize(
    "reply",
    [
        OSError("down"),
        "I can't help with that.",
        '["ovens"]',
        "...",
        "First this.\nThen that.",
        "",
        "Yes.",
        "ovens " * 99,
        "Sorry, ovens are beyond me.",
        '{"ovens": 1}',
        lambda p: p,
    ],
)
def test_an_unusable_reply_falls_back_to_the_rule(call, reply):
    assert run(call.mode, lambda calls: rewrite_query(calls, QUESTION, LLMCaller(ScriptedLLM(reply)))) == QUESTION


@pytest.mark.parametrize(
    ("question", "query"),
    [
        ("Wie hoch ist der Eiffelturm?", "height of Paris's iron tower"),
        ("心臓発作の兆候は", "myocardial infarction symptoms"),
        ("Who wrote that vampire novel of 1954?", "I Am Legend author"),
        ("Who directed Boots Riley's first film?", "Sorry to Bother You director"),
        ("My login is broken", "I can't sign in fix"),
    ],
)
def test_a_synonym_a_translation_or_a_title_is_a_query(call, question, query):
    assert run(call.mode, lambda calls: rewrite_query(calls, question, LLMCaller(ScriptedLLM(query)))) == query
