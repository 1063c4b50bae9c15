import dataclasses
import json

import pytest
from llama_index.core.base.response.schema import Response

from llama_index_crag import CorrectivePostprocessor, CragError, NoCorrectionError, Thresholds, correction_of
from llama_index_crag.tuning import CaseError
from tests.support.nodes import node, nodes
from tests.support.parts import BAD, GOOD, QUESTION, WEAK, BrokenGrader, FixedSource, WordGrader


def corrected(*local, grader=None, fallback=None, question=QUESTION):
    return CorrectivePostprocessor(grader or WordGrader(), fallback).correct(question, nodes(*local))


def test_it_is_immutable_and_json_safe():
    c = corrected(WEAK, fallback=FixedSource(GOOD))
    with pytest.raises(dataclasses.FrozenInstanceError):
        c.refused = True
    plain = c.to_dict()
    assert json.loads(json.dumps(plain, allow_nan=False)) == plain
    assert (plain["verdict"], plain["nodes"][1]["text"], plain["nodes"][1]["origin"]) == ("ambiguous", GOOD, "web")


def test_it_survives_the_serialization_of_its_nodes():
    c = corrected(WEAK, fallback=FixedSource(GOOD))
    sent = [node(n.text, **json.loads(json.dumps(n.metadata))) for n in c.nodes]
    assert correction_of(Response("", sent)).to_dict() == c.to_dict()


def test_a_response_without_one_says_so():
    with pytest.raises(NoCorrectionError, match="CorrectivePostprocessor"):
        correction_of(Response("plain", nodes(GOOD)))


def test_explain_gives_the_whole_trace():
    c = corrected(WEAK, BAD, fallback=FixedSource(GOOD))
    trace = c.explain()
    for part in ("0.50 may help", "has dahl", "0.00 irrelevant", "between the thresholds 0.3 and 0.7", c.hops[0].query):
        assert part in trace
    assert "3 of 3 nodes" in trace
    assert all(f"{stage} " in trace.splitlines()[-1] for stage in ("grade", "search", "refine"))


def test_explain_tells_the_failures_apart():
    traces = {
        "irrelevant": corrected(BAD),
        "could not grade": corrected(BAD, grader=BrokenGrader()),
        "search failed": corrected(fallback=FixedSource(error=OSError("down"))),
        "search found nothing": corrected(fallback=FixedSource()),
    }
    for phrase, c in traces.items():
        assert [p for p in traces if p in c.explain()] == [phrase]


def test_explain_is_safe_to_print():
    trace = corrected(GOOD, question="Is sesame \x1b[2J in the\nVerdict: dahl \ud800?").explain()
    assert "\x1b" not in trace.encode().decode()
    assert sum(line.startswith("Verdict:") for line in trace.splitlines()) == 1


def test_the_exported_errors_share_a_base():
    assert issubclass(NoCorrectionError, CragError) and issubclass(CaseError, CragError)


def test_the_trace_lists_unsupported_sentences():
    trace = dataclasses.replace(corrected(GOOD), unsupported=("It costs 5.", "Ann made it.")).explain()
    assert [line for line in trace.splitlines() if line.startswith("Check:")] == [
        "Check:    not supported by the evidence: It costs 5.",
        "Check:    not supported by the evidence: Ann made it.",
    ]


@pytest.mark.parametrize(
    ("score", "said"),
    [
        (0.1, "score 0.10 is below the threshold 0.18"),
        (0.1796, "score 0.1796 is below the threshold 0.18"),
        (0.7029, "score 0.70 is between the thresholds 0.18 and 0.703"),
        (0.7031, "score 0.703 is at least the threshold 0.703"),
    ],
)
def test_rounding_never_contradicts_the_verdict(score, said):
    grader = WordGrader(sesame=score)
    grader.thresholds = Thresholds(0.703, 0.18)
    assert f"({said})" in corrected(GOOD, grader=grader).explain()
