import pytest
from llama_index.core import PromptTemplate

from llama_index_crag.graders import Example, LLMGrader
from tests.support.llms import ScriptedLLM
from tests.support.nodes import nodes
from tests.support.parts import BAD, GOOD, QUESTION, WEAK

EXAMPLES = [Example("Is it vegan?", "It has no milk.", 0.4, "one step"), ("Is it hot?", "It is mild.", "yes")]


def test_instructions_and_examples_join_the_built_in_prompt(call):
    llm = ScriptedLLM("P1: yes\nP2: partly\nP3: no")
    grader = LLMGrader(llm, prompt="A draft never answers.", examples=EXAMPLES, scale="labels")
    assert [grade.score for grade in call(grader, "grade", QUESTION, nodes(GOOD, WEAK, BAD))] == [0.9, 0.5, 0]
    assert all(part in llm.prompts[0] for part in ("A draft never", "ANSWERS", "gets partly (one step)", "gets yes"))
    assert "0 to 1" not in llm.prompts[0]


@pytest.mark.parametrize(
    "template",
    [
        "As a chef, judge {passages} for {question}",
        PromptTemplate("As a {role}, judge {context_str} for {query_str}").partial_format(role="chef"),
    ],
)
def test_a_template_replaces_the_instructions(call, template):
    llm = ScriptedLLM("P1: 0.8")
    assert call(LLMGrader(llm, prompt=template), "grade", "Is {passages} hot?", nodes("A {question}."))[0].score == 0.8
    assert all(part in llm.prompts[0] for part in ("As a chef", "Is {passages} hot?", "A {question}.", "JSON"))
    assert "ANSWERS" not in llm.prompts[0]


@pytest.mark.parametrize("scale", ["numeric", "labels"])
def test_repeating_the_examples_grades_nothing(scale):
    llm = ScriptedLLM(lambda prompt: prompt[1:])
    [grade] = LLMGrader(llm, examples=EXAMPLES, scale=scale).grade(QUESTION, nodes(GOOD))
    assert grade.score is None and "call failed" not in grade.reason and llm.prompts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "Judge {question}"}, r"{passages}; got \['question'"),
        ({"prompt": PromptTemplate("Judge it")}, r"{passages}; got \[\]"),
        ({"prompt": "{question} {passages} {day}"}, "got .*day"),
        ({"examples": [("q", "p", 7)]}, "less than or equal to 1"),
        ({"examples": [("q", "p", "maybe")]}, "from 0 to 1"),
        ({"scale": "stars"}, "'labels'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        LLMGrader(ScriptedLLM(), **options)
