"""Shadow mode: recording what a correction would have done, while the nodes pass on untouched.

`shadow=True` grades every query while its user waits. A `Shadow` grades a sample, and can do so in the background.
There a query joins the process's one queue when it is reported, which for an engine is once the answer is over.
"""

import logging
import os
import random
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Protocol, Self
from weakref import WeakKeyDictionary

from llama_index.core.schema import NodeWithScore
from pydantic import PositiveInt

from llama_index_crag.correction.loop import correct
from llama_index_crag.correction.notes import add_note
from llama_index_crag.correction.record import LOCAL, Correction, Unseen
from llama_index_crag.correction.run import UNGRADED, Evidence, Run, Step
from llama_index_crag.runtime.calls import BLOCKING, run_blocking
from llama_index_crag.runtime.nodes import copy_of, text_of
from llama_index_crag.runtime.options import SecondsOrZero, Share, checked
from llama_index_crag.runtime.scope import in_background
from llama_index_crag.runtime.secrets import describe_error

_MOST_TENANTS = 10_000
"""Whose counts one `Shadow` holds. Past it, those that have waited longest for a record are forgotten."""
_LAST_GRADING_SECONDS = 2.0
"""The further wait at exit for a grading that is under way, since Python may abort if it ends during a model's run."""
_logger = logging.getLogger("llama_index_crag")
_random = random.SystemRandom()  # It leaves the user's seeded generator alone, and forks do not share its draws.


@checked
@dataclass(frozen=True, eq=False)
class Shadow:
    """Shadow mode for live traffic: grade and log queries, while the users' answers stay as they were.

    Pass it as `shadow=`, together with a `monitor=`. Build one for each log, since it counts the queries that it leaves
    out, and the same tenant's next record holds those counts under `unseen`. Call the corrector's `flush()` before a
    process is frozen or killed.

    Args:
        sample: The share of queries that are graded and logged, from 0 to 1. They are drawn at random. Lower it until
            nothing is dropped, because dropped queries leave the busy times under-represented.
        background: Whether to grade after the reply, on one thread that serves the whole process. The verdict then goes
            only to the monitor. The correction on the response has `skipped` set, and the same `id` as the record.
        max_queue: A query is dropped from the log if this many are already waiting in the process.
        exit_wait: The seconds for which an exiting process goes on grading what is queued.
    """

    sample: Share = 1.0
    background: bool = True
    max_queue: PositiveInt = 100
    exit_wait: SecondsOrZero = 5.0

    def __deepcopy__(self, memo: object) -> Self:
        """A copied postprocessor reports to the same sinks, so it shares the counts too."""
        return self


class Listener(Protocol):
    """Where records and warnings go."""

    def observe(self, correction: Correction, answer: str | None = None, failure: str = "") -> None: ...

    def warn(self, *messages: str) -> None: ...


async def correct_in_shadow(run: Run, question: str, nodes: Sequence[NodeWithScore]) -> None:
    """Record what `correct` would decide without a fallback, but leave all the given nodes in `run.nodes`."""
    policy = run.parts.policy
    policy = replace(policy, ungraded="refuse") if policy.ungraded == "raise" else policy
    run.parts = replace(run.parts, sources=(), stale_sources=(), policy=policy)
    try:
        await correct(run, question, nodes)
    except Exception as error:
        run.fail(question, error)
    _pass_on(run, nodes)


def _pass_on(run: Run, nodes: Sequence[NodeWithScore]) -> None:
    scores = {graded.node.node_id: graded.grade.score for graded in run.local}
    copies = tuple(map(copy_of, nodes))
    for node in copies:
        add_note(node, LOCAL, [(0, len(text_of(node)))], scores.get(node.node_id))
    run.evidence = replace(run.evidence, nodes=copies)


class ShadowedQuery:
    """One query under a `Shadow`. It decides when the query is graded, if at all, and reports it in the run's place."""

    def __init__(self, shadow: Shadow, listener: Listener, run: Run) -> None:
        self.shadow = shadow
        self._listener = listener
        # A run of its own, since the caller's goes on to the answer. The request's callbacks will have ended by then.
        self._later = Run(
            run.parts, BLOCKING, shadow=True, id=run.id, tenant=run.tenant, reader=run.reader, ledger=run.ledger
        )
        self._question = ""
        self._nodes: Sequence[NodeWithScore] = ()
        self._steps: list[Step] = []
        self._context = copy_context()
        self._is_sampled = _random.random() < shadow.sample

    async def correct(self, run: Run, question: str, nodes: Sequence[NodeWithScore]) -> None:
        if self._is_sampled and not self.shadow.background:
            return await correct_in_shadow(run, question, nodes)
        run.asked = question if isinstance(question, str) else ""
        run.ruling = UNGRADED
        run.evidence = Evidence(UNGRADED.verdict)
        run.skipped = "background" if self._is_sampled else "sampled_out"
        _pass_on(run, nodes)
        if self._is_sampled:
            self._question = question
            self._nodes = [copy_of(node) for node in nodes]

    def after_grading(self, step: Step) -> None:
        self._steps.append(step)

    def report(self, correction: Correction, answer: str | None, failure: str) -> None:
        if not self._is_sampled:
            _backlog.count(self.shadow, self._later.tenant, "sampled_out")
        elif not self.shadow.background:
            self._observe(correction, answer, failure)
        elif not _backlog.put(self.shadow, lambda: self._context.run(self._grade_and_report, answer, failure)):
            _backlog.count(self.shadow, self._later.tenant, "dropped")
            self._listener.warn(
                f"Shadow mode is dropping queries, since grading cannot keep up (max_queue={self.shadow.max_queue}). "
                "Users are not affected. Lower Shadow(sample=...) to get an even sample."
            )

    def _grade_and_report(self, answer: str | None, failure: str) -> None:
        run = self._later
        with in_background():
            run_blocking(correct_in_shadow(run, self._question, self._nodes))
            for step in self._steps:
                run_blocking(step(run))
        correction = run.record()
        self._listener.warn(*correction.warnings)
        self._observe(correction, answer, failure)

    def _observe(self, correction: Correction, answer: str | None, failure: str) -> None:
        unseen = _backlog.take_counts(self.shadow, self._later.tenant)
        self._listener.observe(replace(correction, unseen=unseen), answer, failure)


class _Backlog:
    """The queries that wait for the one worker, and the counts that wait for a record. The worker ends when idle."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        """A forked child has no worker, and what was queued or counted is its parent's to report."""
        # Its lock is reentrant, as it must be: the garbage collector may report an abandoned stream at any point.
        self._changed = threading.Condition()
        self._waiting: deque[Callable[[], None]] = deque()
        self._counts: WeakKeyDictionary[Shadow, dict[str | None, Counter[str]]] = WeakKeyDictionary()
        self._is_working = self._is_closed = False
        self._exit_wait = 0.0

    def put(self, shadow: Shadow, work: Callable[[], None]) -> bool:
        """Queue the work, and return whether there was room. This never waits for the worker."""
        with self._changed:
            if self._is_closed or len(self._waiting) >= shadow.max_queue:
                return False
            if not self._is_working:
                self._is_working = True
                self._exit_wait = 0.0
                try:
                    threading.Thread(target=self._work, name="crag-shadow", daemon=True).start()
                except RuntimeError:  # The process may have no more threads.
                    self._is_working = False
                    return False
            self._waiting.append(work)
            self._exit_wait = max(self._exit_wait, shadow.exit_wait)
            return True

    def count(self, shadow: Shadow, tenant: str | None, reason: str) -> None:
        with self._changed:
            tenants = self._counts.setdefault(shadow, {})
            tenants.setdefault(tenant, Counter())[reason] += 1
            if len(tenants) > _MOST_TENANTS:
                del tenants[next(iter(tenants))]

    def take_counts(self, shadow: Shadow, tenant: str | None) -> Unseen | None:
        with self._changed:
            counts = self._counts.get(shadow, {}).pop(tenant, None)
        return Unseen(**counts) if counts else None

    def flush(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._is_working, min(seconds, threading.TIMEOUT_MAX))

    def close(self) -> None:
        self.flush(self._exit_wait)
        with self._changed:
            self._is_closed = True
            dropped = len(self._waiting)
            self._waiting.clear()
        if not self.flush(_LAST_GRADING_SECONDS):
            dropped += 1
        if dropped:
            _logger.warning("Queries that shadow mode dropped at exit: %d. Raise Shadow(exit_wait=...).", dropped)

    def _work(self) -> None:
        while work := self._take_work():
            try:
                work()
            except BaseException as error:  # Even a user's SystemExit must not strand the rest of the queue.
                _logger.warning("Shadow mode lost a record: %s", describe_error(error))

    def _take_work(self) -> Callable[[], None] | None:
        with self._changed:
            if self._waiting:
                return self._waiting.popleft()
            self._is_working = False
            self._changed.notify_all()
            return None


def flush_background(seconds: float) -> bool:
    """Wait until nothing is queued or being graded in this process. Returns False if the time ran out first."""
    return _backlog.flush(seconds)


_backlog = _Backlog()
# `atexit` is too late: by then the thread pools that graders use are shut, and a `multiprocessing` child never runs it.
threading._register_atexit(_backlog.close)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_backlog.start_afresh)
