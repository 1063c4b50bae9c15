import json
import re
from threading import Barrier

import pytest

from llama_index_crag import CorrectivePostprocessor, Policy
from llama_index_crag.errors import GradingError
from llama_index_crag.graders import CascadeGrader, EnsembleGrader, LLMGrader
from tests.support.llms import ScriptedLLM, grading_reply, passages_in
from tests.support.nodes import node, nodes
from tests.support.parts import BAD, GOOD, QUESTION, WEAK, FixedSource, WordGrader

SPICES = ["sesame", "cumin", "ginger", "garlic", "chilli"]
PAIRS = [
    (f"Does the dahl contain {s}?", nodes(BAD, f"The dahl has {SPICES[i // 2 * 2]}.")) for i, s in enumerate(SPICES)
]


def by_question(prompt):
    """Grades each passage for the question that precedes it."""
    parts = re.split(r"<question>.*? (\w+)\?</question>", prompt)
    replies = (json.loads(grading_reply(body, word)) for word, body in zip(parts[1::2], parts[2::2], strict=True))
    return json.dumps({"grades": [grade for reply in replies for grade in reply["grades"]]})


def plain(corrections):
    return [c.to_dict() | {"id": "", "usage": {}, "stages": [stage.name for stage in c.stages]} for c in corrections]


@pytest.mark.parametrize(
    ("build", "passages"),
    [
        (LLMGrader, [10]),
        (lambda llm: CascadeGrader(WordGrader(), LLMGrader(llm)), [6]),
        (lambda llm: EnsembleGrader([WordGrader(), LLMGrader(llm)]), [10]),
        (lambda llm: LLMGrader(llm, prompt="<question>{question}</question>{passages}"), [2] * 5),
    ],
)
def test_a_batch_shares_calls_and_equals_one_by_one(call, build, passages):
    llm = ScriptedLLM(by_question)
    corrector = CorrectivePostprocessor(build(llm), policy=Policy(trust_above=0.9))
    pairs = [*PAIRS, PAIRS[2], ("thanks", nodes(BAD)), (QUESTION, []), (QUESTION, [node(BAD, score=1)])]
    many = call(corrector, "correct_many", iter(pairs))
    assert [len(passages_in(prompt)) for prompt in llm.prompts] == passages
    assert plain(many) == plain(corrector.correct(*pair) for pair in pairs)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda reply: "Yes.",
        lambda reply: 1 / 0,
        lambda reply: re.sub(r"P(\d+)", lambda id_: f"P{(int(id_[1]) - 1) % 2 + 1}", reply),
        lambda reply: reply.replace('"P4"', '"P99"'),
    ],
)
def test_what_a_shared_reply_misses_is_asked_alone(call, spoil):
    llm = ScriptedLLM(lambda prompt: spoil(by_question(prompt)) if "</case>" in prompt else by_question(prompt))
    many = call(CorrectivePostprocessor(LLMGrader(llm)), "correct_many", PAIRS)
    assert [c.verdict for c in many] == ["correct", "incorrect", "correct", "incorrect", "correct"]


def test_shared_calls_fit_the_context(call):
    llm = ScriptedLLM(by_question, context_window=750)
    assert not any(c.ungraded for c in call(CorrectivePostprocessor(LLMGrader(llm)), "correct_many", PAIRS))
    assert 1 < len(llm.prompts) < len(PAIRS)


def test_a_plain_grader_gets_sets_at_once_and_identical_ones_once(call):
    together = Barrier(2, timeout=5)

    class Meeting(WordGrader):
        def grade(self, question, nodes):
            together.wait()
            return super().grade(question, nodes)

    grader = Meeting()
    many = call(CorrectivePostprocessor(grader), "correct_many", [(QUESTION, nodes(t)) for t in (GOOD, WEAK, GOOD)])
    assert [c.verdict for c in many] == ["correct", "ambiguous", "correct"] and len(grader.calls) == 2


def test_bad_cases_lose_only_themselves(call, capsys):
    class NoBatches(WordGrader):
        def grade_many(self, cases):
            raise MemoryError

    pairs = [(" ", nodes(GOOD)), (QUESTION, ["text"]), (QUESTION, None), (QUESTION, nodes(BAD))]
    *bad, good = call(
        CorrectivePostprocessor(NoBatches(), FixedSource(GOOD)), "correct_many", pairs, show_progress=True
    )
    assert all(c.refused and c.ungraded and "Could not correct" in c.explain() for c in bad)
    assert good.final_verdict == "correct" and "4/4" in capsys.readouterr().err


def test_a_raising_policy_keeps_the_results(call):
    corrector = CorrectivePostprocessor(WordGrader(), policy=Policy(ungraded="raise"))
    with pytest.raises(GradingError, match="1 of 2") as failure:
        call(corrector, "correct_many", [(QUESTION, nodes("unreadable")), (QUESTION, nodes(GOOD))])
    assert [c.refused for c in failure.value.corrections] == [True, False]
