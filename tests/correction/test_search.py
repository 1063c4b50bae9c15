import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import MetadataMode

from llama_index_crag import (
    CorrectivePostprocessor,
    CorrectiveQueryEngine,
    Limits,
    Policy,
    Privacy,
    Refiner,
    Verdict,
    correction_of,
    tenant,
)
from llama_index_crag.graders import CascadeGrader, Grade, Grader
from llama_index_crag.runtime.llm_caller import LLMCaller
from llama_index_crag.sources import FunctionSource, Guard, GuardedSource
from llama_index_crag.sources.query import query_key
from tests.support.llms import ScriptedLLM
from tests.support.nodes import nodes
from tests.support.parts import BAD, GOOD, QUESTION, WEAK, FixedRetriever, FixedSource, WordGrader, texts
from tests.support.responses import ask

TWO_STEP = "When was the supplier of the dahl founded?"
STEP_ONE, STEP_TWO = "The supplier of the dahl is Otter Mill.", "Otter Mill was founded in 1888."


@pytest.fixture
def correct(call):
    def run(given, question=QUESTION, grader=None, **options):
        return call(CorrectivePostprocessor(grader or WordGrader(), **options), "correct", question, given)

    return run


@pytest.fixture
def stuck():
    """Blocks whoever calls it until the test is over, so that a test which waits for it fails."""
    over = threading.Event()

    def wait():
        over.wait(20)
        waited.append(True)

    waited = []
    yield wait
    assert not waited
    over.set()


async def awaited(query):
    return [{"text": GOOD, "title": "Sheet"}]


@pytest.mark.parametrize(
    ("fallback", "web"), [(lambda query: [GOOD], True), (awaited, True), (FixedRetriever(nodes(GOOD)), False)]
)
def test_a_function_or_a_retriever_is_a_source(correct, fallback, web):
    c = correct(nodes(BAD), fallback=fallback)
    assert (texts(c), c.from_web, "on web text" in c.explain()) == ([GOOD], web, web)
    assert ("<web_quote>" in c.nodes[0].node.get_content(MetadataMode.LLM)) == web


def test_duplicates_are_dropped(correct):
    c = correct(nodes(WEAK), fallback=FixedSource(WEAK.upper(), GOOD, f" {GOOD}\n"))
    assert (texts(c), c.hops[0].duplicates) == ([WEAK, GOOD], 2)


def test_web_text_does_not_push_better_local_evidence_out_of_the_budget(correct):
    grader = WordGrader(rice=0.6, dahl=0.4)
    c = correct(nodes(WEAK), grader=grader, fallback=FixedSource("The dahl is red."), refiner=Refiner(max_tokens=10))
    assert texts(c) == [WEAK]


@pytest.mark.parametrize("llm", [None, ScriptedLLM("always the same query")])
def test_hops_never_repeat_a_query(correct, llm):
    web = FixedSource(BAD)
    c = correct(nodes(BAD), fallback=web, max_hops=3, llm=llm)
    assert [hop.query for hop in c.hops] == web.queries
    assert len(set(map(query_key, web.queries))) == len(web.queries) == 2


def test_hops_end_when_the_wordings_run_out_or_the_source_fails(correct):
    assert len(correct([], "sesame", fallback=FixedSource(), max_hops=9).hops) == 1
    assert len(correct([], fallback=FixedSource(error=OSError()), max_hops=9).hops) == 1


def test_the_next_query_uses_what_the_last_hop_found(correct):
    def search(query):
        return [STEP_TWO if "Otter Mill" in query else STEP_ONE]

    c = correct([], TWO_STEP, WordGrader(founded=0.9, supplier=0.5), fallback=search, max_hops=3)
    assert (c.hops[1].query, texts(c), c.final_verdict) == ("Otter Mill founded", [STEP_ONE, STEP_TWO], Verdict.CORRECT)


@pytest.mark.parametrize("follow_up", [False, True])
def test_local_text_leaves_only_on_request(correct, follow_up):
    web, llm = FixedSource(), ScriptedLLM("")
    options = {"fallback": web, "max_hops": 3, "privacy": Privacy(follow_up=follow_up), "llm": llm}
    correct(nodes(STEP_ONE), TWO_STEP, WordGrader(supplier=0.5), **options)
    assert ("Otter" in " ".join(web.queries), "Otter" in " ".join(llm.prompts)) == (follow_up, follow_up)


@pytest.mark.models
def test_a_retry_asks_the_users_retriever_in_other_words_through_their_filters(mode):
    class Picky(BaseRetriever):
        def _retrieve(self, query_bundle):
            asked.append(query_bundle.query_str)
            return (
                nodes(BAD)
                if len(asked) == 1
                else nodes("The lentil dahl contains sesame.", "Secret: the dahl has sesame.")
            )

    class NoSecrets(BaseNodePostprocessor):
        def _postprocess_nodes(self, given, query_bundle=None):
            return [n for n in given if "Secret" not in n.text]

    asked, web = [], FixedSource(GOOD)
    options = {"fallback": ["retry", web], "node_postprocessors": [NoSecrets()]}
    engine = CorrectiveQueryEngine.from_args(Picky(), ScriptedLLM("Yes."), **options)
    c = correction_of(ask(mode, engine, QUESTION)[0])
    assert (asked, web.queries) == ([QUESTION, "dahl contain sesame"], [])
    assert (texts(c), c.hops[0].source) == ([BAD, "The lentil dahl contains sesame."], "retry")
    with pytest.raises(ValueError, match="from_args"):
        engine.with_retriever(FixedRetriever([]))


def test_the_search_runs_while_local_strips_are_chosen(correct):
    meeting = threading.Barrier(2, timeout=20)

    class Slow(WordGrader):
        def score_strips(self, question, passages):
            meeting.wait()
            return super().score_strips(question, passages)

    c = correct(nodes(WEAK), grader=Slow(), fallback=lambda query: [] if meeting.wait() >= 0 else None)
    assert (c.hops[0].outcome, c.warnings) == ("nothing", ())


def test_only_a_third_party_gets_a_redacted_query(correct):
    web, own = FixedSource(), FunctionSource(lambda query: [], external=False)
    c = correct([], "Did a@example.org order the dahl?", fallback=[own, web])
    assert ["@" in hop.query for hop in c.hops] == [True, False]
    assert web.queries == [c.hops[1].query]


def test_a_vetoed_query_is_not_sent(correct):
    web = FixedSource(GOOD)
    c = correct([], fallback=web, privacy=Privacy(hook=lambda query: None), max_hops=3)
    assert ([(hop.outcome, hop.query) for hop in c.hops], web.queries, c.refused) == ([("vetoed", "")], [], True)


def test_an_ambiguous_result_is_refused_by_the_policy_that_bars_it(correct):
    c = correct(nodes(BAD), fallback=FixedSource(WEAK), policy=Policy(incorrect="search_then_refuse"))
    assert (c.final_verdict, c.refused_by, c.nodes) == (Verdict.AMBIGUOUS, "policy", ())


@pytest.mark.slow
def test_a_third_party_that_hangs_is_given_up_without_a_deadline(correct, stuck, monkeypatch):
    monkeypatch.setattr("llama_index_crag.correction.search.THIRD_PARTY_SECONDS", 0.3)
    c = correct([], fallback=[lambda query: stuck(), FixedSource(GOOD)])
    assert texts(c) == [GOOD] and "did not answer within 0.3 seconds" in c.hops[0].error


def test_a_function_of_the_users_own_stays_on_the_callers_thread():
    threads = []
    own = FunctionSource(lambda query: threads.append(threading.current_thread()), external=False)
    CorrectivePostprocessor(WordGrader(), own).correct(QUESTION, [])
    assert threads == [threading.current_thread()]


def test_condensed_strips_are_marked(correct):
    web = FixedSource(GOOD)
    web.condenser = LLMCaller(ScriptedLLM('{"T1": "It has sesame."}'))
    (node,) = correct([], fallback=web).nodes
    assert (node.text, node.metadata["crag"]["verbatim"], node.metadata["crag"]["spans"]) == (
        "It has sesame.",
        False,
        [],
    )


@pytest.mark.slow
def test_at_the_deadline_a_search_gives_way_to_the_local_evidence(correct, stuck):
    c = correct(nodes(WEAK), fallback=lambda query: stuck(), limits=Limits(deadline=0.3))
    assert (texts(c), c.hops[0].outcome, c.usage.timeouts) == ([WEAK], "failed", 1)
    assert "Limits(deadline" in c.hops[0].error


@pytest.mark.slow
def test_at_the_deadline_a_grader_gives_way_and_a_cascade_keeps_its_first_grade(correct, stuck):
    class Stuck(Grader):
        def grade(self, question, nodes):
            stuck()
            return [Grade(0)]

    c = correct(nodes(WEAK), grader=Stuck(), limits=Limits(deadline=0.3))
    assert (c.ungraded, texts(c)) == (True, [WEAK])
    limits = Limits(deadline=0.6)
    c = correct(nodes(WEAK), grader=CascadeGrader(WordGrader(dahl=0.6), Stuck()), limits=limits)
    assert (c.ungraded, c.confidence) == (False, 0.6)


@pytest.mark.slow
def test_no_query_is_recorded_after_the_deadline(correct, stuck):
    c = correct([], fallback=[lambda query: stuck(), FixedSource(GOOD)], limits=Limits(deadline=0.3))
    assert (len(c.hops), "stopped at the deadline" in c.warnings[-1]) == (1, True)


def test_a_source_that_raises_stop_iteration_fails(correct):
    assert correct([], fallback=FixedSource(error=StopIteration())).hops[0].outcome == "failed"


@pytest.mark.parametrize(("status", "attempts"), [(503, 3), (429, 3), (401, 1)])
def test_a_guard_reads_the_status_in_a_users_http_error(correct, status, attempts):
    request = httpx.Request("GET", "http://127.0.0.1/")
    error = httpx.HTTPStatusError("no", request=request, response=httpx.Response(status))
    c = correct([], fallback=GuardedSource(FixedSource(error=error), guard=Guard(backoff=0.001)))
    assert c.hops[0].attempts == attempts


def test_limits(correct):
    grader, limits = WordGrader(), Limits(max_question=50, max_node=100, max_nodes=2)
    with pytest.raises(ValueError, match="max_question=50"):
        correct([], "why " * 20, limits=limits)
    c = correct(nodes("x " * 100, GOOD, WEAK), grader=grader, limits=limits)
    assert (c.verdict, grader.calls) == (Verdict.CORRECT, [(QUESTION, [GOOD])])
    assert ["max_node=100" in c.grades[0].reason, "max_nodes=2" in c.grades[2].reason] == [True, True]


def test_each_thread_and_task_has_its_own_tenant():
    corrector, names = CorrectivePostprocessor(WordGrader()), [f"t{i}" for i in range(10)]

    def blocking(name):
        with tenant(name):
            return corrector.correct(QUESTION, nodes(GOOD)).tenant

    async def awaiting(name):
        with tenant(name):
            return (await corrector.acorrect(QUESTION, nodes(GOOD))).tenant

    async def together():
        return await asyncio.gather(*map(awaiting, names))

    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(blocking, names)) == asyncio.run(together()) == names
    assert corrector.correct(QUESTION, nodes(GOOD)).tenant is None


@pytest.mark.parametrize(
    ("question", "parts"),
    [
        ("Why was card 4111 1111 1111 1111 declined?", ["4111", "1111"]),
        ("When does Project Blue Falcon Nine launch?", ["Project", "Blue", "Falcon", "Nine"]),
        (f"why {'so ' * 58}card 4111 1111 1111 1111 {'so ' * 99}declined", ["4111", "1111"]),
    ],
    ids=["card", "pattern", "clipped"],
)
def test_no_query_holds_a_part_of_what_is_redacted(correct, question, parts):
    web = FixedSource()
    correct([], question, fallback=web, max_hops=9, privacy=Privacy(patterns=["Project Blue Falcon Nine"]))
    assert web.queries
    assert [part for part in parts if part in " ".join(web.queries)] == []


def test_a_follow_up_holds_no_part_of_a_private_name_in_local_text(correct):
    web, privacy = FixedSource(), Privacy(patterns=["Otter of Devon"], follow_up=True)
    local = nodes("The supplier of the dahl is Otter of Devon, in Exeter.")
    correct(local, TWO_STEP, WordGrader(supplier=0.5), fallback=web, max_hops=3, privacy=privacy)
    assert [name for name in ("Otter", "Devon", "Exeter") if name in " ".join(web.queries)] == ["Exeter"]


def test_a_question_with_only_private_words_is_not_sent(correct):
    web = FixedSource(GOOD)
    c = correct([], "Who is a@example.org?", fallback=web, max_hops=3)
    assert ([hop.outcome for hop in c.hops], web.queries) == (["vetoed"], [])


@pytest.mark.parametrize(("result", "hops"), [("long " * 20, 2), ("unreadable", 1)])
def test_a_failed_grader_ends_the_hops_and_an_oversized_result_does_not(correct, result, hops):
    assert len(correct([], fallback=FixedSource(result), max_hops=3, limits=Limits(max_node=50)).hops) == hops


def test_a_generator_function_keeps_to_the_deadline(correct, stuck):
    def search(query):
        stuck()
        yield GOOD

    assert "DeadlineError" in correct([], fallback=search, limits=Limits(deadline=0.1)).hops[0].error


def test_stop_iteration_is_a_failure_and_not_a_hang(correct):
    class Empty(WordGrader):
        def score_strips(self, question, passages):
            return next(iter([]))

    c = correct(nodes(WEAK), grader=Empty(), fallback=lambda query: next(iter([])), limits=Limits(deadline=5))
    assert ["StopIteration" in warning for warning in c.warnings] == [True, True]
