"""The generator sees what it would see in the stock engine, and a message that seeks nothing is simply answered."""

import pytest
from llama_index.core.chat_engine import CondensePlusContextChatEngine
from llama_index.core.embeddings import MockEmbedding
from llama_index.core.llms import ChatMessage
from llama_index.core.memory import (
    ChatMemoryBuffer,
    ChatSummaryMemoryBuffer,
    Memory,
    SimpleComposableMemory,
    StaticMemoryBlock,
    VectorMemory,
)

from llama_index_crag import GAP_RULE, CheckAnswer, CorrectivePostprocessor, Policy, Shadow, correction_of
from llama_index_crag.chat import CorrectiveChatEngine
from llama_index_crag.chat.follow_ups import OPENING as CONDENSE
from llama_index_crag.chat.prompts import CONVERSATION_RULE
from tests.support.llms import ScriptedLLM
from tests.support.nodes import nodes
from tests.support.parts import BAD, GOOD, QUESTION, WEAK, FixedRetriever, FixedSource, WordGrader

TURNS = [f"I joined seven months ago. {QUESTION}", "Is it hot?", "thanks"]


def chat_of(llm, text=GOOD, correcting=None, **options):
    corrector = CorrectivePostprocessor(WordGrader(), **correcting or {})
    return CorrectiveChatEngine.from_defaults(FixedRetriever(nodes(text)), llm, corrector=corrector, **options)


def reading_as(reading, answer="Noted."):
    return ScriptedLLM(lambda prompt: reading if CONDENSE in prompt else answer)


def vector_memory():
    return VectorMemory.from_defaults(embed_model=MockEmbedding(embed_dim=4), retriever_kwargs={"similarity_top_k": 1})


def with_block(method):
    block = StaticMemoryBlock(name="profile", static_content="Works in Kestrel.")
    return Memory.from_defaults(memory_blocks=[block], insert_method=method)


MEMORIES = {
    "default": lambda: None,
    "buffer": ChatMemoryBuffer.from_defaults,
    "summary": ChatSummaryMemoryBuffer.from_defaults,
    "vector": vector_memory,
    "composable": lambda: SimpleComposableMemory.from_defaults(secondary_memory_sources=[vector_memory()]),
    "block": lambda: with_block("system"),
    "block in a message": lambda: with_block("user"),
}


@pytest.mark.slow
@pytest.mark.parametrize("memory", MEMORIES.values(), ids=MEMORIES)
def test_with_any_memory_the_prompt_is_the_stock_one_with_our_rules(call, memory):
    ours, stock = ScriptedLLM("Noted."), ScriptedLLM("Noted.")
    plain = CondensePlusContextChatEngine.from_defaults(FixedRetriever(nodes(GOOD)), stock, memory=memory())
    for chat in (chat_of(ours, memory=memory()), plain):
        for message in TURNS[:2]:
            call(chat, "chat", message)
    assert "seven months" in ours.prompts[-1]
    assert ours.prompts[-1].replace(f"\n\n{CONVERSATION_RULE}\n\n{GAP_RULE}", "") == stock.prompts[-1]


@pytest.mark.slow
@pytest.mark.parametrize("shadow", [True, Shadow(sample=0)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"system_prompt": " Be a pirate. ", "context_prompt": "Sheets: {context_str}"},
        {"condense_prompt": "{chat_history} so {question}"},
        {"skip_condense": True},
    ],
)
def test_shadow_mode_changes_no_prompt(call, shadow, options):
    ours, stock, web = ScriptedLLM("Noted."), ScriptedLLM("Noted."), FixedSource(GOOD)
    plain = CondensePlusContextChatEngine.from_defaults(FixedRetriever(nodes(BAD)), stock, **options)
    for chat in (chat_of(ours, BAD, {"shadow": shadow, "fallback": web}, **options), plain):
        assert [str(call(chat, "chat", message)) for message in TURNS] == ["Noted."] * 3
    assert (ours.prompts, web.queries) == (stock.prompts, [])


def test_a_memory_block_is_not_taken_for_the_users_words(call):
    web = FixedSource()
    chat = chat_of(reading_as("Is Kestrel hot?"), WEAK, {"fallback": web}, memory=with_block("user"))
    for message in TURNS[:2]:
        call(chat, "chat", message)
    assert web.queries[-1] == "Is hot?"


def test_braces_in_the_conversation_are_plain(call):
    llm = ScriptedLLM("Noted.")
    call(chat_of(llm), "chat", QUESTION, [ChatMessage("{context_str}"), ChatMessage("{", role="assistant")])
    assert "user: {context_str}\nassistant: {\n" in llm.prompts[-1]


def test_a_long_conversation_loses_its_oldest_turns_and_not_the_evidence(call):
    llm = ScriptedLLM("Noted.", context_window=3000)
    turns = [ChatMessage(f"Turn {n}{', and so on' * 30}.", role=("user", "assistant")[n % 2]) for n in range(60)]
    chat = chat_of(llm, chat_history=[ChatMessage("Be brief.", role="system"), *turns], skip_condense=True)
    call(chat, "chat", QUESTION)
    [prompt] = llm.prompts
    assert GOOD in prompt and "Be brief.\nuser: Turn 4" in prompt and "Turn 59" in prompt
    assert len(chat.chat_history) == 63


@pytest.mark.parametrize("policy", [Policy(), Policy.strict(), Policy(incorrect="hand_over", hand_over=pytest.fail)])
@pytest.mark.parametrize("history", [None, [ChatMessage(QUESTION), ChatMessage("Yes.", role="assistant")]])
def test_a_message_that_seeks_nothing_is_neither_refused_nor_searched(call, history, policy):
    web, llm = FixedSource(GOOD), reading_as("CHAT: the assistant's employer", "Brindle Tools.")
    chat = chat_of(llm, BAD, {"fallback": web, "policy": policy}, system_prompt="You work for Brindle Tools.")
    response = call(chat, "chat", "Who do you work for?", history)
    correction = correction_of(response)
    assert (str(response), correction.refused, correction.request) == ("Brindle Tools.", False, "small_talk")
    assert (web.queries, len(llm.prompts), correction.usage.llm_calls) == ([], 2, 1)
    assert all("You work for Brindle Tools." in prompt for prompt in llm.prompts)


@pytest.mark.parametrize(("answer", "searches"), [("Hello.", 0), ("[NONE: dahl]\nUnknown.", 1)])
def test_a_statement_that_the_llm_could_not_read_is_searched_only_after_a_gap(call, answer, searches):
    web = FixedSource()
    call(chat_of(reading_as("", answer), WEAK, {"fallback": web}), "chat", "My name is Odile.")
    assert len(web.queries) == searches


@pytest.mark.parametrize(("message", "calls"), [(QUESTION, 1), ("Can I eat the dahl?", 2)])
def test_a_first_question_is_searched_before_the_answer(call, message, calls):
    llm = reading_as(message)
    assert correction_of(call(chat_of(llm, WEAK, {"fallback": FixedSource(GOOD)}), "chat", message)).from_web
    assert len(llm.prompts) == calls


def test_a_yes_to_an_offer_is_no_small_talk(call):
    history = [ChatMessage("Is there dahl?"), ChatMessage("Yes. Shall I check it for sesame?", role="assistant")]
    assert correction_of(call(chat_of(reading_as(QUESTION)), "chat", "ok thanks", history)).question == QUESTION


@pytest.mark.models
def test_the_answer_check_accepts_what_the_user_said_earlier(call):
    chat = chat_of(reading_as(QUESTION, "You joined 7 months ago. You ate 99 pies."), check_answer=True)
    history = [ChatMessage("I joined 7 months ago."), ChatMessage("You ate 99 pies.", role="assistant")]
    assert correction_of(call(chat, "chat", QUESTION, history)).unsupported == ("You ate 99 pies.",)


def test_a_small_window_holds_as_much_history_as_in_the_stock_engine():
    llm = ScriptedLLM("Noted.", context_window=4096)
    chat = chat_of(llm)
    chat.chat("My draft about a zebra: " + "word " * 2400)
    chat.chat("Summarise my draft")
    assert "zebra" in llm.prompts[-1]


@pytest.mark.parametrize(("reading", "options"), [("CHAT: it", {"skip_condense": True}), ("Bananas.", {})])
def test_a_question_about_the_conversation_is_not_searched_even_if_it_was_not_rewritten(reading, options):
    web, history = FixedSource(), [ChatMessage(QUESTION), ChatMessage("Yes.", role="assistant")]
    chat = chat_of(reading_as(reading), WEAK, {"fallback": web}, chat_history=history, **options)
    assert (str(chat.chat("What was my first question?")), web.queries) == ("Noted.", [])


def test_an_answer_may_rest_on_a_memory_block():
    chat = chat_of(
        ScriptedLLM("You work in Kestrel."), memory=with_block("system"), check_answer=CheckAnswer(judge=None)
    )
    assert correction_of(chat.chat(QUESTION)).unsupported == ()


def test_a_page_that_an_answer_did_not_use_is_no_fact():
    web = FixedSource("The dahl contains 30 sesame seeds.")
    chat = chat_of(ScriptedLLM("It may be served with rice."), WEAK, {"fallback": web})
    assert correction_of(chat.chat(QUESTION)).from_web
    assert [fact.text for fact in chat.facts] == [WEAK]
