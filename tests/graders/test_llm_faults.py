import time

import pytest

from llama_index_crag import CorrectivePostprocessor
from llama_index_crag.graders import LLMGrader
from llama_index_crag.runtime.scope import Spending, counting
from tests.support.nodes import nodes
from tests.support.parts import GOOD, QUESTION, texts
from tests.support.servers import FakeOpenAI, Raw

KEY = "plain0key0of0this0test"
GRADED = '{"grades": [{"id": "P1", "score": 1, "keep": [1]}]}'
FAULTS = {
    "400": (Raw(400, {"error": {"message": "bad"}}), "400"),
    "401": (Raw(401, {"error": {"message": f"Incorrect key {KEY}"}}), "401"),
    "429": (Raw(429), "429"),
    "500": (Raw(500), "500"),
    "not JSON": (Raw(body=b"<html>"), "failed"),
    "empty choices": (Raw(body={"choices": []}), "failed"),
    "reset": (Raw(drop=True), "Connection"),
    "hang": (Raw(delay=60), "timeout of 0.4 s"),
    "trickle": (Raw(body=b" " * 1200, trickle=0.05), "timeout of 0.4 s"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_no_fault_raises_or_outlasts_the_timeout(call, name):
    reply, cause = FAULTS[name]
    timeout = 0.4 if "timeout" in cause else 20
    with FakeOpenAI(reply) as server:
        corrector = CorrectivePostprocessor(LLMGrader(server.llm(api_key=KEY), timeout=timeout))
        began = time.monotonic()
        correction = call(corrector, "correct", QUESTION, nodes(GOOD))
        assert time.monotonic() - began < timeout + 3
    assert texts(correction) == [GOOD]
    assert cause in " ".join(correction.warnings)
    assert KEY not in repr(correction)


@pytest.mark.slow
def test_the_timeout_spans_all_calls_of_a_grading(call):
    def slowly(request):
        time.sleep(0.3)
        return GRADED

    with FakeOpenAI(slowly) as server:
        grades = call(LLMGrader(server.llm("gpt-4"), timeout=1), "grade", QUESTION, nodes(*[f"{GOOD} " * 300] * 8))
        assert len(server.requests) <= 4
    assert "timeout" in grades[-1].reason


@pytest.mark.slow
def test_a_shared_call_that_hangs_is_not_repeated_for_each_case(call):
    with FakeOpenAI(Raw(delay=60)) as server, counting() as ledger:
        cases = [(f"{QUESTION} {n}", nodes(GOOD)) for n in range(3)]
        rows = call(LLMGrader(server.llm(), timeout=0.3), "grade_many", cases)
    assert [row[0].score for row in rows] == [None] * 3
    assert ledger.total.timeouts == 1


def test_calls_and_tokens_are_reported(call):
    with FakeOpenAI(GRADED) as server, counting() as ledger:
        call(LLMGrader(server.llm()), "grade", QUESTION, nodes(GOOD))
    words = len(server.prompts[0].split())
    assert ledger.total == Spending(llm_calls=1, prompt_tokens=words, completion_tokens=len(GRADED.split()))


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "30", True])
def test_a_bad_timeout_is_named(timeout):
    with FakeOpenAI() as server, pytest.raises(ValueError, match="timeout"):
        LLMGrader(server.llm(), timeout=timeout)
