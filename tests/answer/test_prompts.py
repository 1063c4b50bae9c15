"""The generator gets the stock engine's prompt, with the gap rule and nothing else added."""

import json

import pytest
from llama_index.core import PromptTemplate
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.response_synthesizers import CompactAndRefine
from pydantic import BaseModel

from llama_index_crag import DEFAULT_REFUSAL, GAP_RULE, CorrectivePostprocessor, CorrectiveQueryEngine, correction_of
from llama_index_crag.answer.gap import gap_rule
from llama_index_crag.answer.prompts import with_rules
from tests.support.llms import ScriptedLLM
from tests.support.nodes import nodes
from tests.support.parts import GOOD, QUESTION, WEAK, FixedRetriever, WordGrader
from tests.support.responses import ask
from tests.support.servers import FakeOpenAI

MODES = ["compact", "refine", "simple_summarize", "tree_summarize", "accumulate", "compact_accumulate"]
OWN = "{context_str} {query_str}"


class Dish(BaseModel):
    """What a dish contains."""

    answer: str


def ours(llm, *texts, shadow=False, **options):
    corrector = CorrectivePostprocessor(WordGrader(), shadow=shadow)
    return CorrectiveQueryEngine.from_args(FixedRetriever(nodes(*texts)), llm, corrector=corrector, **options)


def stock(llm, *texts, **options):
    return RetrieverQueryEngine.from_args(FixedRetriever(nodes(*texts)), llm, **options)


def rules_of(response_mode):
    """That of each call, for two nodes."""
    later = {"refine": [gap_rule(is_refining=True)], "accumulate": [GAP_RULE]}
    return [GAP_RULE, *later.get(response_mode, [])]


@pytest.mark.parametrize("response_mode", MODES)
@pytest.mark.parametrize("first", [GOOD, "The dahl is hot."], ids=["correct", "ambiguous"])
def test_a_completion_model_gets_the_rule_before_the_stock_prompt(mode, response_mode, first):
    plain, llm = ScriptedLLM(), ScriptedLLM()
    ask(mode, stock(plain, first, WEAK, response_mode=response_mode), QUESTION)
    ask(mode, ours(llm, first, WEAK, response_mode=response_mode), QUESTION)
    expected = [f"{rule}\n\n{prompt}" for rule, prompt in zip(rules_of(response_mode), plain.prompts, strict=True)]
    assert sorted(llm.prompts) == sorted(expected)


@pytest.mark.slow
@pytest.mark.parametrize("response_mode", MODES)
def test_a_chat_model_gets_the_rule_at_the_end_of_the_stock_system_message(mode, response_mode):
    def messages(build):
        with FakeOpenAI() as openai:
            ask(mode, build(openai.llm(reuse_client=False), GOOD, WEAK, response_mode=response_mode), QUESTION)
        return [[(each["role"], each["content"]) for each in request.body["messages"]] for request in openai.requests]

    def with_rule(rule, said):
        system = [content for role, content in said if role == "system"]
        return [("system", "\n\n".join([*system, rule])), *said[len(system) :]]

    expected = [with_rule(*pair) for pair in zip(rules_of(response_mode), messages(stock), strict=True)]
    assert sorted(messages(ours)) == sorted(expected)


def test_a_completion_model_wraps_the_rule_with_its_prompt():
    llm = ScriptedLLM(completion_to_prompt=lambda prompt: f"<s>{prompt}</s>")
    ours(llm, GOOD).query(QUESTION)
    assert llm.prompts[0].startswith(f"<s>{GAP_RULE}") and llm.prompts[0].count("<s>") == 1


def test_the_engines_templates_stay_stock():
    engine, plain = ours(ScriptedLLM(), GOOD), stock(ScriptedLLM(), GOOD)
    engine.query(QUESTION)
    ours_now, theirs = ({name: t.get_template() for name, t in each.get_prompts().items()} for each in (engine, plain))
    assert ours_now == theirs


@pytest.mark.parametrize(("question", "shadow"), [("thanks", False), (QUESTION, True)])
def test_small_talk_and_shadow_mode_get_no_rule(mode, question, shadow):
    llm = ScriptedLLM()
    ask(mode, ours(llm, GOOD, shadow=shadow, refusal="No idea."), question)
    assert ["[NONE:" in prompt for prompt in llm.prompts] == [False]


@pytest.mark.parametrize(
    ("told", "refusal", "added"),
    [
        ("Be brief.", None, ""),
        ("Be brief.", "No idea.", f"{GAP_RULE}\n\n"),
        (GAP_RULE, "No idea.", ""),
        ("If unsure, say: No idea.", "No idea.", ""),
        (f"If unsure, say: {DEFAULT_REFUSAL}", "No idea.", ""),
    ],
)
def test_an_own_template_gets_the_rule_only_for_a_refusal_that_it_cannot_ask_for(told, refusal, added):
    llm = ScriptedLLM()
    ours(llm, GOOD, text_qa_template=PromptTemplate(f"{told} {OWN}"), refusal=refusal).query(QUESTION)
    assert llm.prompts == [f"{added}{told} {GOOD} {QUESTION}"]


@pytest.mark.parametrize("place", ["template", "system prompt"])
def test_the_rule_works_where_the_user_puts_it(mode, streaming, place):
    llm = ScriptedLLM("PARTIAL: nuts\nIt has sesame.", system_prompt=None if place == "template" else GAP_RULE)
    template = PromptTemplate(f"{OWN} {GAP_RULE}") if place == "template" else None
    response, text = ask(mode, ours(llm, GOOD, text_qa_template=template, streaming=streaming), QUESTION)
    assert (text, correction_of(response).outcome) == ("It has sesame.", "answered_in_part")
    assert llm.prompts[0].count(GAP_RULE) == 1


def test_to_a_template_without_the_rule_a_bare_line_is_the_answer(mode, streaming):
    engine = ours(ScriptedLLM("NONE: no allergens"), GOOD, text_qa_template=PromptTemplate(OWN), streaming=streaming)
    response, text = ask(mode, engine, QUESTION)
    assert (text, correction_of(response).refused) == ("NONE: no allergens", False)


@pytest.mark.parametrize("refusal", [None, "No {idea} at all."])
@pytest.mark.parametrize("refuses", [False, True])
def test_a_schema_is_asked_for_the_refusal_in_place_of_the_line(mode, refusal, refuses):
    sentence = refusal or DEFAULT_REFUSAL
    answer = sentence if refuses else "Yes."
    llm = ScriptedLLM(json.dumps({"answer": answer}))
    response, _ = ask(mode, ours(llm, GOOD, output_cls=Dish, refusal=refusal), QUESTION)
    assert (response.response, correction_of(response).refused) == (Dish(answer=answer), refuses)
    assert [(sentence in prompt, "[NONE:" in prompt) for prompt in llm.prompts] == [(True, False)]


def test_a_synthesizer_that_shares_its_prompts_with_a_part_is_never_changed():
    class Delegating(CompactAndRefine):
        def _update_prompts(self, prompts):
            changes.append(prompts)

    changes = []
    synthesizer = Delegating(ScriptedLLM())
    assert (with_rules(synthesizer, None, has_web_text=False), changes) == (synthesizer, [])
