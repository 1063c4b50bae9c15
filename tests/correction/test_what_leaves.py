"""Words that only the documents gave reach no third party, on any path."""

from datetime import datetime

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from llama_index.core.llms import ChatMessage

from llama_index_crag import (
    CheckAnswer,
    CorrectivePostprocessor,
    CorrectiveQueryEngine,
    Freshness,
    Policy,
    Privacy,
    correction_of,
)
from llama_index_crag.chat import CorrectiveChatEngine
from llama_index_crag.chat.follow_ups import OPENING as CONDENSE
from llama_index_crag.sources import FunctionSource
from tests.support.llms import ScriptedLLM, kind_of
from tests.support.nodes import node, nodes
from tests.support.parts import GOOD, QUESTION, WEAK, FixedRetriever, FixedSource, WordGrader

RARE = st.one_of(
    st.from_regex(r"[QZqz]x[a-z]{5}", fullmatch=True),
    st.from_regex(r"ZX[1-9]{3}", fullmatch=True),
    st.from_regex(r"Ж[а-я]{5}", fullmatch=True),
    st.text("夜鷹北極", min_size=2, max_size=3),
)
NOTHING_SEARCHED = Policy(ambiguous="refuse", incorrect="refuse", stale="refuse")


def june():
    return datetime(2024, 6, 1)


@st.composite
def scenes(draw):
    """An LLM that works the rare word into every reply, and a document that holds it in its text or metadata."""
    rare = draw(RARE)
    condensed = draw(st.sampled_from([f"Who owns {rare}'s dahl?", f"REWORD: Who is {rare}?", f"dahl,{rare.upper()}"]))
    answer = draw(
        st.sampled_from([f"[NONE: {rare}]\nNo {rare}.", f"[PARTIAL: {rare}]\n{rare}.", f"{rare} has 99 vans."])
    )

    def reply(prompt):
        return condensed if CONDENSE in prompt else f"dahl {rare}" if kind_of(prompt) == "rewrite" else answer

    text = draw(st.sampled_from([GOOD, WEAK, "It is confidential."]))
    date = draw(st.sampled_from(["2024-05-30", "2020-01-01"]))
    document = draw(st.sampled_from([node(f"{text} {rare} buys it.", date=date), node(text, title=rare, date=date)]))
    return rare, reply, document


def everything_sent(scene, policy, max_hops):
    _, reply, document = scene
    llm, sent = ScriptedLLM(reply), []
    archive = FunctionSource(lambda query: [f"Archived: dahl {document.text}"], external=False)
    web, feed = (lambda query: sent.append(query) or ["A dahl is a stew."]), (lambda query: sent.append(query))
    freshness = Freshness(90, clock=june, source=feed)
    corrector = CorrectivePostprocessor(
        WordGrader(), [archive, web], llm, max_hops=max_hops, policy=policy, freshness=freshness
    )
    check = CheckAnswer(on_unsupported="retry", llm=False)
    engine = CorrectiveQueryEngine.from_args(FixedRetriever([document]), llm, corrector=corrector, check_answer=check)
    engine.query(QUESTION)
    chat = CorrectiveChatEngine(engine, llm)
    chat.chat(QUESTION)
    chat.chat("Who owns that dahl company?")
    "".join(chat.stream_chat("And its dahl vans?").response_gen)
    return sent


@pytest.mark.models
@settings(max_examples=40)
@given(scenes(), st.sampled_from([Policy(), Policy(ambiguous="answer_then_search")]), st.integers(1, 3))
def test_no_source_is_sent_a_word_that_only_the_documents_gave(scene, policy, max_hops):
    sent = everything_sent(scene, policy, max_hops)
    assume(sent)
    assert scene[0].casefold() not in " ".join(sent).casefold()


@pytest.mark.models
@settings(max_examples=20)
@given(scenes())
def test_a_policy_that_searches_nothing_sends_nothing(scene):
    assert everything_sent(scene, NOTHING_SEARCHED, 2) == []


def searched_for(condensed, *history, web=None, **options):
    web = web or FixedSource()
    corrector = CorrectivePostprocessor(WordGrader(), web, **options)
    engine = CorrectiveQueryEngine.from_args(FixedRetriever(nodes(WEAK)), ScriptedLLM("Noted."), corrector=corrector)
    said = [ChatMessage(text, role=role) for text, role in zip(history, ("user", "assistant"), strict=True)]
    response = CorrectiveChatEngine(engine, ScriptedLLM(condensed)).chat("How many employees has it?", said)
    return web.queries, correction_of(response)


def test_a_follow_up_keeps_the_users_words_and_loses_the_documents():
    talk = "What is Project Nightjar?", "The takeover of Borealis Foods."
    asked = "How many employees does Borealis Foods of Project Nightjar have?"
    sent, correction = searched_for(asked, *talk)
    assert (sent, correction.question) == (["How many employees does of Project Nightjar have?"], asked)
    assert searched_for(asked, *talk, privacy=Privacy(follow_up=True))[0] == [asked]


def test_a_follow_up_that_is_all_private_is_not_sent():
    sent, correction = searched_for("Is Borealis big?", "What is Project Nightjar?", "Borealis.")
    assert (sent, correction.hops[0].outcome) == ([], "vetoed")


def test_a_secret_does_not_leave_without_its_label():
    sent, _ = searched_for("Why is Summer2024 rejected?", "pwd=Summer2024 is rejected, why?", "No idea.")
    assert sent == ["Why is rejected?"]


def test_a_name_that_the_web_gave_may_go_back_to_it():
    web, llm = FixedSource("Otter Mill grinds the sesame."), ScriptedLLM("Where is Otter Mill?")
    corrector = CorrectivePostprocessor(WordGrader(), web)
    chat = CorrectiveChatEngine.from_defaults(FixedRetriever([]), llm, corrector=corrector)
    chat.chat(QUESTION)
    chat.chat("Where is it?")
    assert web.queries[-1] == "Where is Otter Mill?"


@pytest.mark.models
@pytest.mark.parametrize(("stale", "searches"), [("search", (1, 1)), ("refuse", (0, 0))])
@pytest.mark.parametrize("answer", ["[NONE: sesame]\nUnknown.", "It has 99 seeds."], ids=["gap", "unsupported"])
def test_a_late_search_follows_the_choice_for_stale_answers(call, answer, stale, searches):
    feed, web = FixedSource(name="feed"), FixedSource()
    freshness = Freshness(90, clock=june, source=feed)
    corrector = CorrectivePostprocessor(WordGrader(), web, freshness=freshness, policy=Policy(stale=stale))
    retriever = FixedRetriever(
        [node("Sesame is a seed, like sesame.", date="2024-05-30"), node(GOOD, date="2020-01-01")]
    )
    options = {"corrector": corrector, "check_answer": CheckAnswer(on_unsupported="retry")}
    call(CorrectiveQueryEngine.from_args(retriever, ScriptedLLM(answer), **options), "query", QUESTION)
    assert (len(feed.queries), len(web.queries)) == searches


def test_a_name_that_a_document_gave_stays_private_though_a_page_lists_it():
    web = FixedSource("Sesame is sold by Acme, Borealis and Otter Mill.")
    llm, corrector = ScriptedLLM("Where is Borealis?"), CorrectivePostprocessor(WordGrader(), [web, web])
    chat = CorrectiveChatEngine.from_defaults(
        FixedRetriever(nodes(f"{WEAK} We will buy Borealis.")), llm, corrector=corrector
    )
    chat.chat(QUESTION)
    chat.chat("Where is that company?")
    assert web.queries and "Borealis" not in " ".join(web.queries)
