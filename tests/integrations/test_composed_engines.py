import json

import pytest
from llama_index.core.query_engine import RouterQueryEngine, SubQuestionQueryEngine
from llama_index.core.question_gen import LLMQuestionGenerator
from llama_index.core.selectors import LLMMultiSelector, LLMSingleSelector
from llama_index.core.tools import QueryEngineTool

from llama_index_crag import CorrectiveQueryEngine, CorrectiveTool, corrections_of
from tests.support.llms import ScriptedLLM
from tests.support.parts import GOOD, QUESTION, texts
from tests.support.responses import ask


def router(tools, choices=(1, 2)):
    chooser = ScriptedLLM(json.dumps([{"choice": choice, "reason": "fits"} for choice in choices]))
    selector = (LLMMultiSelector if len(choices) > 1 else LLMSingleSelector).from_defaults(chooser)
    return RouterQueryEngine(selector, tools)


def sub_questions(tools):
    items = [{"sub_question": QUESTION, "tool_name": tool.metadata.name} for tool in tools]
    generator = LLMQuestionGenerator.from_defaults(ScriptedLLM(json.dumps({"items": items})))
    return SubQuestionQueryEngine.from_defaults(tools, question_gen=generator, verbose=False, use_async=False)


def tools_of(engines, kind):
    return [kind.from_defaults(engine, name) for name, engine in engines.items()]


@pytest.mark.parametrize("compose", [router, sub_questions])
def test_one_correction_for_each_sub_answer(mode, compose, engines, llm):
    response, _ = ask(mode, compose(tools_of(engines, CorrectiveTool)), QUESTION)
    assert [(c.refused, texts(c)) for c in corrections_of(response)] == [(False, [GOOD]), (True, [])]
    assert "NOTICE" not in llm.prompts[-1]


@pytest.mark.parametrize("compose", [router, sub_questions])
def test_a_stock_tool_loses_only_our_engines_refusals(mode, compose, engines):
    response, _ = ask(mode, compose(tools_of(engines, QueryEngineTool)), QUESTION)
    ours = isinstance(engines["vans"], CorrectiveQueryEngine)
    assert [c.refused for c in corrections_of(response)] == ([False] if ours else [False, True])


@pytest.mark.parametrize("choice", [1, 2])
def test_a_router_with_one_choice_keeps_the_record(mode, choice, engines):
    response, _ = ask(mode, router(tools_of(engines, QueryEngineTool), [choice]), QUESTION)
    assert [c.refused for c in corrections_of(response)] == [choice == 2]
