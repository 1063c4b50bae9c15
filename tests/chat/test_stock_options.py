"""Whatever a user gave to LlamaIndex's `condense_plus_context` engine."""

import inspect

import pytest
from llama_index.core import VectorStoreIndex
from llama_index.core.callbacks import CallbackManager, CBEventType, LlamaDebugHandler
from llama_index.core.chat_engine import CondensePlusContextChatEngine
from llama_index.core.embeddings import MockEmbedding
from llama_index.core.llms import ChatMessage
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.postprocessor import SimilarityPostprocessor
from llama_index.core.prompts import PromptTemplate, RichPromptTemplate

from llama_index_crag import GAP_RULE, CorrectivePostprocessor, CorrectiveQueryEngine, correction_of
from llama_index_crag.answer.gap import gap_rule
from llama_index_crag.chat import CorrectiveChatEngine
from llama_index_crag.chat.prompts import CONVERSATION_RULE
from tests.support.llms import ScriptedLLM
from tests.support.nodes import nodes
from tests.support.parts import BAD, GOOD, QUESTION, WEAK, FixedRetriever, FixedSource, WordGrader
from tests.support.servers import FakeOpenAI

PIRATE = 'You are a pirate. Reply as {"say": "..."}, or {query_str}.'
HISTORY = [ChatMessage(QUESTION), ChatMessage("Yes.", role="assistant")]


def chat_of(llm, *texts, fallback=None, shadow=False, **options):
    corrector = CorrectivePostprocessor(WordGrader(), fallback, shadow=shadow)
    retriever = FixedRetriever(nodes(*texts or [GOOD]))
    return CorrectiveChatEngine.from_defaults(retriever, llm, corrector=corrector, **options)


def named_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters if each.kind is not each.VAR_KEYWORD]


def test_from_defaults_has_the_stock_signature():
    stock = named_parameters(CondensePlusContextChatEngine.from_defaults)
    assert named_parameters(CorrectiveChatEngine.from_defaults) == stock


def test_from_index_takes_what_as_chat_engine_takes(call):
    debug, llm = LlamaDebugHandler(print_trace_on_end=False), ScriptedLLM("Aye.")
    options = {
        "llm": llm,
        "chat_history": HISTORY,
        "memory": ChatMemoryBuffer.from_defaults(),
        "system_prompt": PIRATE,
        "context_prompt": "Sheets: {context_str}",
        "context_refine_prompt": "More: {context_msg}",
        "condense_prompt": "{chat_history} {question}",
        "skip_condense": True,
        "node_postprocessors": [SimilarityPostprocessor(similarity_cutoff=0.1)],
        "callback_manager": CallbackManager([debug]),
        "verbose": False,
    }
    stock = CondensePlusContextChatEngine.from_defaults, CondensePlusContextChatEngine
    assert {"retriever", *options} == {name for build in stock for name, *_ in named_parameters(build)}
    index = VectorStoreIndex([each.node for each in nodes(GOOD)], embed_model=MockEmbedding(embed_dim=4))
    corrector = CorrectivePostprocessor(WordGrader())
    chat = CorrectiveChatEngine.from_index(index, corrector, chat_mode="condense_plus_context", **options)
    response = call(chat, "chat", QUESTION)
    assert str(response) == "Aye." and f"Sheets: {GOOD}\n\n{PIRATE}" in llm.prompts[0]
    assert (response.sources[0].raw_input, response.sources[0].content) == ({"message": QUESTION}, GOOD)
    assert len(debug.get_event_pairs(CBEventType.SYNTHESIZE)) == 1
    with pytest.raises(ValueError, match=r"not 'simple'.*node_postprocessors"):
        CorrectiveChatEngine.from_index(index, corrector, llm=llm, chat_mode="simple")


@pytest.mark.parametrize("context_prompt", [None, "Sheets: {context_str}"])
def test_a_chat_model_gets_one_system_message(call, context_prompt):
    with FakeOpenAI("Aye.") as openai:
        call(chat_of(openai.llm(), system_prompt=PIRATE, context_prompt=context_prompt), "chat", QUESTION)
    system, user = openai.requests[0].body["messages"]
    assert (system["role"], user["role"]) == ("system", "user")
    assert system["content"].endswith(f"{PIRATE}\n\n{CONVERSATION_RULE}\n\n{GAP_RULE}")
    assert user["content"] == QUESTION and GOOD in system["content"]


@pytest.mark.parametrize(
    "options",
    [
        {"response_mode": "tree_summarize"},
        {"response_mode": "accumulate"},
        {"text_qa_template": PromptTemplate("{context_str} {query_str}")},
        {"text_qa_template": RichPromptTemplate("{{ context_str }} {{ query_str }}")},
    ],
)
def test_the_system_prompt_joins_any_template(options):
    llm = ScriptedLLM("Aye.")
    chat_of(llm, system_prompt=PIRATE, **options).chat(QUESTION)
    assert all(part in llm.prompts[0] for part in (PIRATE, GOOD, QUESTION, GAP_RULE))


def test_a_chat_template_keeps_the_llms_own_way_of_joining_messages():
    llm = ScriptedLLM("Aye.", messages_to_prompt=lambda messages: "|".join(each.content.strip() for each in messages))
    template = RichPromptTemplate('{% chat role="user" %}{{ context_str }}{% endchat %}')
    chat_of(llm, system_prompt=PIRATE, text_qa_template=template).chat(QUESTION)
    assert llm.prompts == [f"{PIRATE}\n\n{CONVERSATION_RULE}\n\n{GAP_RULE}|{GOOD}"]


@pytest.mark.parametrize(
    ("prompt", "shown"),
    [
        ("Use the sheets.", f"Use the sheets.\n\n{GOOD}"),
        (PromptTemplate("For {shop}: {context_str}").partial_format(shop="Acme"), f"For Acme: {GOOD}"),
        (PromptTemplate("Read {docs}", template_var_mappings={"context_str": "docs"}), f"Read {GOOD}"),
        (PromptTemplate("{x}", function_mappings={"x": lambda **kw: kw.get("context_str", "") + "!"}), f"{GOOD}!"),
    ],
)
def test_a_context_prompt_shows_the_evidence_once(prompt, shown):
    llm = ScriptedLLM("Aye.")
    chat_of(llm, context_prompt=prompt).chat(QUESTION)
    assert shown in llm.prompts[0] and llm.prompts[0].count(GOOD) == 1


def test_the_refine_prompt_gets_what_did_not_fit():
    llm = ScriptedLLM("Aye.", context_window=1400)
    sheets = [f"Sheet {number} says that the dahl has sesame{', and more' * 150}." for number in range(3)]
    prompt = "So far: {existing_answer} More: {context_msg}"
    chat_of(llm, *sheets, system_prompt=PIRATE, context_refine_prompt=prompt).chat(QUESTION)
    assert len(llm.prompts) > 1
    assert all("So far: Aye. More: " in later and gap_rule(is_refining=True) in later for later in llm.prompts[1:])
    assert all(PIRATE in each for each in llm.prompts) and GAP_RULE in llm.prompts[0]


@pytest.mark.parametrize("options", [{"system_prompt": PIRATE}, {"context_prompt": "Sheets: {context_str}"}])
def test_refusing_still_works_with_the_users_prompts(call, options):
    llm = ScriptedLLM(lambda prompt: "Aye." if GOOD in prompt or GAP_RULE not in prompt else "[NONE: sesame]\nArr.")
    options |= {"refusal": "No such sheet."}
    assert str(call(chat_of(llm, BAD, **options), "chat", QUESTION)) == "No such sheet."
    assert not any(GAP_RULE in prompt for prompt in llm.prompts)
    refused = call(chat_of(llm, WEAK, **options), "chat", QUESTION)
    assert (str(refused), correction_of(refused).refused_by) == ("No such sheet.", "generator")
    second = call(chat_of(llm, "Sesame, or sesame.", fallback=FixedSource(GOOD), **options), "chat", QUESTION)
    assert (str(second), correction_of(second).outcome) == ("Aye.", "answered_from_fallback")


def test_conversations_that_share_a_query_engine_keep_their_own_prompts():
    llm, corrector = ScriptedLLM("Aye."), CorrectivePostprocessor(WordGrader())
    engine = CorrectiveQueryEngine.from_args(FixedRetriever(nodes(GOOD)), llm, corrector=corrector)
    assert "".join(CorrectiveChatEngine(engine, system_prompt=PIRATE).stream_chat(QUESTION).response_gen) == "Aye."
    CorrectiveChatEngine(engine).chat(QUESTION)
    engine.query(QUESTION)
    assert [PIRATE in prompt for prompt in llm.prompts] == [True, False, False]


@pytest.mark.parametrize(
    ("reply", "question"),
    [("Enthält das Gericht Senf?", "Enthält das Gericht Senf?"), ("", f"{QUESTION} Has it mustard?")],
)
def test_the_users_condense_prompt_words_the_question(call, capsys, reply, question):
    llm = ScriptedLLM(lambda prompt: reply if "In German" in prompt else "Aye.")
    chat = chat_of(llm, chat_history=HISTORY, condense_prompt="In German: {chat_history} | {question}", verbose=True)
    assert correction_of(call(chat, "chat", "Has it mustard?")).question == question
    assert llm.prompts[0].endswith(f"In German: user: {QUESTION}\nassistant: Yes. | Has it mustard?")
    assert capsys.readouterr().out == f"Condensed question: {question}\n"


def test_skip_condense_takes_the_message_as_it_is(call):
    llm = ScriptedLLM("Aye.")
    response = call(chat_of(llm, chat_history=HISTORY, skip_condense=True), "chat", "Has it mustard?")
    assert (correction_of(response).question, len(llm.prompts)) == ("Has it mustard?", 1)


def test_from_defaults_leaves_a_given_memory_as_it_is():
    memory = ChatMemoryBuffer.from_defaults(chat_history=list(HISTORY))
    assert chat_of(ScriptedLLM(), memory=memory, chat_history=[]).chat_history == HISTORY


@pytest.mark.parametrize("name", ["system_prompt", "context_prompt", "context_refine_prompt", "condense_prompt"])
def test_a_prompt_of_the_wrong_kind_is_named(name):
    with pytest.raises(TypeError, match=f"{name}=.*should be a valid string"):
        chat_of(ScriptedLLM(), **{name: ["Be brief."]})
