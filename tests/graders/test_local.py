import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from llama_index_crag.errors import ModelError
from llama_index_crag.graders.local import LocalGrader
from llama_index_crag.strips import Passage
from llama_index_crag.verdict import Verdict
from tests.support.nodes import node, nodes

GRADER = LocalGrader()
QUESTION = "How long is the warranty on the kettle?"
ANSWER = "The kettle has a warranty of three years."
FILLER = "Deliveries leave the depot each morning and reach most towns by noon. "
DOCUMENTS = [
    "Lentil dahl, 400 g. Red lentils simmered with tomato, cumin and coconut milk. Contains mustard and celery.",
    "Employees accrue 25 days of paid holiday a year. Up to five unused days carry over, with a manager's approval.",
    "The tenant pays rent on the first of each month. Either party may end the lease with sixty days' written notice.",
    "Redis keeps its data in memory and can write snapshots to disk. Replicas follow the primary asynchronously.",
    "PostgreSQL stores rows in heap pages, and writes each change to a log before it commits.",
]


def verdicts(grades):
    return [GRADER.thresholds.verdict(grade.score) for grade in grades]


def test_an_answer_beats_a_near_miss_and_a_stranger(call):
    grades = call(GRADER, "grade", QUESTION, nodes(FILLER, ANSWER, "The kettle holds two litres.", *DOCUMENTS[:2]))
    assert [verdict is Verdict.CORRECT for verdict in verdicts(grades)] == [False, True, False, False, False]
    assert verdicts(grades)[0] is Verdict.INCORRECT
    assert "three years" in ANSWER[slice(*grades[1].answer)]
    assert "three years" in grades[1].reason
    assert sum("answer" in grade.signals for grade in grades) == 3


@pytest.mark.parametrize("before", [12, 30, 75])
def test_an_answer_in_the_last_sentence_of_a_long_node_counts(call, before):
    text = "Ünïcödé 😀 first. " + FILLER * before + ANSWER
    (grade,) = call(GRADER, "grade", QUESTION, [node(text, title="Shop handbook")])
    assert verdicts([grade]) == [Verdict.CORRECT]
    assert "three years" in text[slice(*grade.answer)]


def test_the_title_is_read(call):
    text = "It has a warranty of three years."
    kettle, tent = call(GRADER, "grade", QUESTION, [node(text, title="Kettle"), node(text, title="Tent")])
    assert kettle.signals["relevance"] > tent.signals["relevance"] + 3


@pytest.mark.parametrize("question", ["", "what is \ud83d?", "x" * 100_000, FILLER * 500 + QUESTION], ids=len)
def test_odd_input_is_graded(call, question):
    grades = call(GRADER, "grade", question, nodes("", " \n", "lone \udc00 surrogate \0"))
    assert verdicts(grades)[:2] == [Verdict.INCORRECT] * 2
    assert grades[2].score is not None


@pytest.mark.parametrize(
    ("request_", "relevant"),
    [
        ("Tell me about the lentil dahl", {0}),
        ("Tell me about the holiday policy", {1}),
        ("Describe the rental agreement", {2}),
        ("Compare Redis with PostgreSQL", {3, 4}),
        ("Tell me about the Apollo programme", set()),
        ("Tell me about the chicken korma", set()),
        ("List all the planets", set()),
        ("Compare Mozart with Haydn", set()),
    ],
)
def test_a_broad_request_is_graded_on_its_subjects(call, request_, relevant):
    grades = call(GRADER, "grade", request_, nodes(*DOCUMENTS))
    assert {i for i, verdict in enumerate(verdicts(grades)) if verdict is not Verdict.INCORRECT} == relevant
    assert not any("answer" in grade.signals for grade in grades)


def test_half_of_a_comparison_is_ambiguous(call):
    grades = call(GRADER, "grade", "Compare Redis with Cassandra", nodes(*DOCUMENTS))
    assert verdicts(grades)[3] is Verdict.AMBIGUOUS
    assert Verdict.CORRECT not in verdicts(grades)
    assert "Cassandra" in grades[3].reason


def test_strips_near_the_best_are_kept_and_far_passages_are_not_read():
    near = Passage(f"{FILLER}{ANSWER} {DOCUMENTS[1]}", signals={"relevance": 8})
    far = Passage(ANSWER, signals={"relevance": -9})
    scores, unread = GRADER.score_strips(QUESTION, [near, far])
    kept = [near.text[start:end].strip() for (start, end), s in zip(near.strips, scores, strict=True) if s >= 0.5]
    assert kept == [ANSWER]
    assert unread == [0]


def test_copies_and_threads_agree():
    expected = GRADER.grade(QUESTION, nodes(ANSWER, FILLER))
    graders = [GRADER, copy.deepcopy(GRADER), pickle.loads(pickle.dumps(GRADER))] * 3
    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(lambda grader: grader.grade(QUESTION, nodes(ANSWER, FILLER)), graders)) == [expected] * 9


def test_a_missing_model_fails_at_first_use(call, tmp_path):
    grader = LocalGrader(reader=tmp_path / "absent")
    assert call(grader, "grade", QUESTION, []) == []
    with pytest.raises(ModelError, match="absent"):
        call(grader, "grade", QUESTION, nodes(ANSWER))


@pytest.mark.parametrize("options", [{"read_top": 0}, {"precision": "int4"}, {"reader": ""}])
def test_bad_options_raise(options):
    with pytest.raises(ValueError, match="got"):
        LocalGrader(**options)
