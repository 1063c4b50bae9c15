import copy
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.schema import MediaResource, Node, NodeWithScore

from llama_index_crag import CheckAnswer, CorrectivePostprocessor, CorrectiveQueryEngine, Shadow, correction_of, tenant
from llama_index_crag.chat import CorrectiveChatEngine
from llama_index_crag.correction import shadow as module
from llama_index_crag.monitoring import Monitor, read_log
from llama_index_crag.runtime import scope
from tests.support.llms import ScriptedLLM
from tests.support.nodes import node, nodes
from tests.support.parts import BAD, GOOD, QUESTION, FixedRetriever, WordGrader, texts
from tests.support.responses import ask


class HeldGrader(WordGrader):
    """Grades only once it is let go, and notes where it ran."""

    def __init__(self):
        super().__init__()
        self.entered, self.go, self.seen = threading.Event(), threading.Event(), []

    def grade(self, question, nodes):
        self.seen.append((threading.current_thread(), scope.current_tenant(), scope._scope.get().is_background))
        self.entered.set()
        assert self.go.wait(60)
        return super().grade(question, nodes)


@pytest.fixture
def grader():
    yield (held := HeldGrader())
    held.go.set()
    assert module.flush_background(60)


def watching(grader, **options):
    records = []
    monitor = Monitor(records.append, text=True)
    return CorrectivePostprocessor(grader, shadow=Shadow(**options), monitor=monitor), records


def finish(corrector):
    corrector.grader.go.set()
    assert corrector.flush()


def test_the_reply_does_not_wait_and_later_changes_do_not_reach_the_grader(call, grader):
    corrector, records = watching(grader)
    corrector.correct(QUESTION, nodes(BAD))  # It holds the worker.
    given = [node(GOOD, title="Dahl"), NodeWithScore(node=Node(text_resource=MediaResource(text=BAD)))]
    with tenant("acme"):
        passed = call(corrector, "postprocess_nodes", given, query_str=QUESTION)
    correction = correction_of(passed)
    assert texts(correction) == [GOOD, BAD] and not any("crag" in each.metadata for each in given)
    assert (correction.skipped, correction.ungraded, correction.refused) == ("background", True, False)
    assert "in the background" in correction.explain() and not records and not corrector.flush(0)
    for changed in (given, passed):
        changed[0].node.text = changed[0].metadata["title"] = changed[1].node.text_resource.text = "changed"
        changed.clear()
    finish(corrector)
    record = records[1]
    assert (record["id"], record["tenant"], record["verdict"]) == (correction.id, "acme", "correct")
    assert [(grade["title"], grade["text"]) for grade in record["grades"]] == [("Dahl", GOOD), ("", BAD)]
    assert grader.seen[1] == (grader.seen[0][0], "acme", True) and grader.seen[0][0] is not threading.current_thread()


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("given", [[GOOD, BAD], []])
def test_an_engine_answers_as_without_us_and_its_record_gets_the_answer(mode, grader, streaming, given):
    (corrector, records), seen = watching(grader), []
    for kind, options in [(RetrieverQueryEngine, {}), (CorrectiveQueryEngine, {"corrector": corrector})]:
        llm = ScriptedLLM("Yes.")
        engine = kind.from_args(FixedRetriever(nodes(*given)), llm, streaming=streaming, **options)
        seen.append((ask(mode, engine, QUESTION)[1], llm.prompts))
    finish(corrector)
    assert seen[0] == seen[1]
    assert [(r["answer"], r["shadow"], r["refused"]) for r in records] == [(seen[0][0], True, not given)]


def test_the_answer_is_checked_in_the_background_too(call, grader):
    corrector, records = watching(grader)
    llm, check = ScriptedLLM("It costs £45."), CheckAnswer(judge=None)
    engine = CorrectiveQueryEngine.from_args(FixedRetriever(nodes(GOOD)), llm, corrector=corrector, check_answer=check)
    assert not correction_of(call(engine, "query", QUESTION)).unsupported
    finish(corrector)
    assert records[0]["unsupported_sentences"] == ["It costs £45."]


def test_retrieve_and_chat_give_one_record_each(call, grader):
    corrector = CorrectivePostprocessor(grader, shadow=Shadow(), monitor=(records := []).append)
    engine = CorrectiveQueryEngine.from_args(FixedRetriever(nodes(GOOD)), ScriptedLLM("Yes."), corrector=corrector)
    assert str(call(engine, "synthesize", QUESTION, call(engine, "retrieve", QUESTION))) == "Yes."
    assert str(call(CorrectiveChatEngine(engine), "chat", QUESTION)) == "Yes."
    finish(corrector)
    assert [record["verdict"] for record in records] == ["correct"] * 2


def test_a_full_queue_drops_and_each_tenant_counts_its_own(grader, caplog):
    corrector, records = watching(grader, max_queue=2)
    corrector.correct(QUESTION, nodes(BAD))
    assert grader.entered.wait(60)
    for name in "abaaab":
        with tenant(name):
            assert texts(corrector.correct(QUESTION, nodes(BAD))) == [BAD]
    finish(corrector)
    dropped = [(record["tenant"], record.get("unseen", {}).get("dropped")) for record in records]
    assert dropped == [(None, None), ("a", 3), ("b", 1)]
    assert caplog.text.count("max_queue=2") == 1


@pytest.mark.parametrize("background", [False, True])
def test_only_the_sample_is_graded_and_the_rest_is_counted(call, monkeypatch, background):
    monkeypatch.setattr(module._random, "random", iter([0.9, 0.25, 0.1, 0.2, 0.5, 0.0]).__next__)
    corrector, records = watching(WordGrader(), sample=0.25, background=background)
    skipped = []
    for _ in range(6):
        skipped.append(call(corrector, "correct", QUESTION, nodes(GOOD)).skipped)
        assert corrector.flush()
    out, taken = "sampled_out", "background" if background else None
    assert skipped == [out, out, taken, taken, out, taken] and len(corrector.grader.calls) == 3
    assert [record.get("unseen", {}).get(out) for record in records] == [2, None, 1]


def test_a_batch_is_graded_at_once(call):
    corrector, records = watching(WordGrader(), sample=0)
    [correction] = call(corrector, "correct_many", [(QUESTION, nodes(BAD))])
    assert (correction.verdict, texts(correction), len(records)) == ("incorrect", [BAD], 1)


def test_the_worker_outlives_a_failure(caplog):
    def sink(record):
        if record["verdict"] == "incorrect":
            sys.exit("gone")
        records.append(record)

    corrector, records = CorrectivePostprocessor(WordGrader(), shadow=Shadow(), monitor=sink), []
    for question, text in [(QUESTION, BAD), (" ", GOOD), (QUESTION, GOOD)]:
        corrector.correct(question, nodes(text))
    assert corrector.flush() and "lost a record" in caplog.text
    assert [record.get("refused_by") for record in records] == ["error", None]


@pytest.mark.parametrize(
    "clone",
    [
        copy.deepcopy,
        lambda it: pickle.loads(pickle.dumps(it)),
        lambda it: CorrectivePostprocessor.from_dict(it.to_dict(), grader=it.grader, monitor=it.monitor),
    ],
)
def test_a_copy_works(tmp_path, clone):
    corrector = CorrectivePostprocessor(WordGrader(), shadow=Shadow(max_queue=7), monitor=tmp_path / "log")
    corrector.correct(QUESTION, nodes(GOOD))
    (twin := clone(corrector)).correct(QUESTION, nodes(BAD))
    assert twin.flush() and twin.shadow.max_queue == 7
    assert [record["verdict"] for record in read_log(tmp_path / "log")] == ["correct", "incorrect"]


@pytest.mark.parametrize(
    "options", [{"sample": 10}, {"sample": float("nan")}, {"background": "no"}, {"max_queue": 0}, {"exit_wait": -1}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Shadow(**options)


PROGRAM = """
import multiprocessing, sys, threading
from concurrent.futures import ThreadPoolExecutor
from llama_index_crag import CorrectivePostprocessor, Shadow, tenant
from tests.support.nodes import nodes
from tests.support.parts import GOOD, QUESTION, WordGrader

class AtExit(WordGrader):
    def grade(self, question, nodes):
        while not go.wait(0.01):
            pass
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(super().grade, question, nodes).result()

def ask(name):
    with tenant(name):
        for _ in range(3):
            corrector.correct(QUESTION, nodes(GOOD))
    if sys.argv[2] != "0":
        threading._register_atexit(go.set)

go = threading.Event()
corrector = CorrectivePostprocessor(AtExit(), shadow=Shadow(exit_wait=float(sys.argv[2])), monitor=sys.argv[1])
ask("parent")
child = multiprocessing.get_context("fork").Process(target=ask, args=["child"])
child.start()
child.join()
sys.exit(child.exitcode)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("exit_wait", ["60", "0"])
def test_a_process_and_its_fork_each_flush_their_own_at_exit_or_say_what_they_dropped(tmp_path, exit_wait):
    (log := tmp_path / "log").touch()
    command = [sys.executable, "-c", PROGRAM, log, exit_wait]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    logged = [(record["tenant"], record["verdict"]) for record in read_log(log)]
    assert logged == ([] if exit_wait == "0" else [("child", "correct")] * 3 + [("parent", "correct")] * 3)
    assert done.stderr.count("dropped at exit: 3.") == (2 if exit_wait == "0" else 0)
