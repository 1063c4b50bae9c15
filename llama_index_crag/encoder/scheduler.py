"""Sharing the cores between queries, so that under overload some are served well rather than all badly.

A grading takes a `turn`. About as many have theirs as there are cores, and the rest wait in order of arrival. Every
model run goes to one set of threads, which serve the oldest turn first and drop the runs of a caller who has left.
"""

import atexit
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from queue import PriorityQueue
from typing import Any, TypeVar

from llama_index_crag.errors import DeadlineError
from llama_index_crag.runtime.scope import Scope, Spending, current_scope, setting, spend

T = TypeVar("T")

_RESERVE = 0.03
"""Seconds before the deadline at which a grading gives up, which leaves it the time to step down."""
_POLL = 0.05
"""Seconds between looks at whether a waiting caller has left."""
_CAUTION = 1.2
"""A grading that starts and then runs out of time wastes all its work, so its own estimate is raised this much."""
_HOPE = 0.7
"""Waiting in vain costs no work, and the queue may be quicker than it looks, so its estimate is lowered this much."""
_HOPELESS = 2.0
"""A grading with none ahead of it takes time from nobody, so it tries unless it needs this many times what it has."""
_SURPRISE = 1.5
"""The most by which one grading may be taken to have exceeded its estimate."""
_MEMORY = 0.9
"""The weight of the past in the running estimate of what a grading costs."""
_EXIT_WAIT = 10.0
"""The most seconds for which exit waits for the calls into ONNX Runtime that are under way."""


class OutOfTimeError(DeadlineError):
    """The models cannot do this work before the deadline, or its caller has left."""


@dataclass(eq=False)
class Turn:
    """One caller's claim on the models. `size` is its work, in any unit that is the same for all turns of a `kind`."""

    scope: Scope
    number: int
    kind: object = None
    size: float = 0.0
    spent: float = 0.0
    """The seconds that its model runs have taken, summed over the cores. Other work slows them, so it counts too."""

    @property
    def rank(self) -> tuple[bool, int]:
        return self.scope.is_background, self.number

    @property
    def time_left(self) -> float:
        if self.scope.caller_has_left:
            return -math.inf
        return math.inf if self.scope.ends_at is None else self.scope.ends_at - _RESERVE - time.monotonic()

    def check(self) -> None:
        if self.time_left <= 0:
            raise OutOfTimeError("The local models ran out of the time that Limits(deadline=...) gives.")


@dataclass(order=True)
class _ModelRun:
    rank: tuple[bool, int, int]
    turn: Turn = field(compare=False)
    work: Callable[[], Any] = field(compare=False)
    result: Future[Any] = field(compare=False, default_factory=Future)


_current_turn: ContextVar[Turn | None] = ContextVar("crag_turn", default=None)


class Scheduler:
    """The queue of gradings, and the threads that run the models. Those are daemons, so exit drops the queue."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self._numbers = itertools.count()
        self._runs: PriorityQueue[_ModelRun] = PriorityQueue()
        self._lock = threading.Lock()
        self._waiting: dict[Turn, threading.Event] = {}
        self._admitted: list[Turn] = []
        self._usual_cost: dict[object, tuple[float, float]] = {}
        """For each kind of turn, running sums of the seconds that turns took and of their sizes."""
        for _ in range(cores):
            threading.Thread(target=self._serve, name="crag-model", daemon=True).start()

    @contextmanager
    def turn(self, kind: object, size: float) -> Iterator[Turn]:
        """Wait to be admitted. Raises OutOfTimeError as soon as it is plain that the deadline cannot be met."""
        turn = Turn(current_scope(), next(self._numbers), kind, size)
        cost = None
        try:
            self._wait_for_admission(turn)
            with setting(_current_turn, turn):
                yield turn
            cost = turn.spent
        except OutOfTimeError:
            spend(Spending(out_of_time=1))
            raise
        finally:
            self._leave(turn, cost)

    def start(self, works: Sequence[Callable[[], T]]) -> Callable[[], list[T]]:
        """Queue model runs, which must not queue others. The result waits for them, or raises OutOfTimeError."""
        turn = _current_turn.get() or Turn(current_scope(), next(self._numbers))
        turn.check()
        runs = [_ModelRun((*turn.rank, next(self._numbers)), turn, work) for work in works]
        for run in runs:
            self._runs.put(run)

        def results() -> list[T]:
            try:
                while wait([run.result for run in runs], max(0, min(turn.time_left, _POLL))).not_done:
                    turn.check()
                return [run.result.result() for run in runs]
            finally:
                for run in runs:
                    run.result.cancel()

        return results

    def _serve(self) -> None:
        while True:
            self._perform(self._runs.get())

    def _perform(self, run: _ModelRun) -> None:
        if not run.result.set_running_or_notify_cancel():
            return
        started = time.perf_counter()
        try:
            run.turn.check()
            output = run.work()
        except BaseException as error:
            run.result.set_exception(error)
        else:
            with self._lock:
                run.turn.spent += time.perf_counter() - started
            run.result.set_result(output)

    def _wait_for_admission(self, turn: Turn) -> None:
        arrived = time.perf_counter()
        woken = threading.Event()
        with self._lock:
            depth = len(self._waiting)
            self._waiting[turn] = woken
        spend(Spending(queue_depth=depth))
        try:
            while not self._try_to_admit(turn):
                woken.wait(_POLL)
                woken.clear()
        finally:
            spend(Spending(waited=time.perf_counter() - arrived))

    def _try_to_admit(self, turn: Turn) -> bool:
        with self._lock:
            turn.check()
            queued = [other for other in self._waiting if other.rank < turn.rank]
            running = [other for other in self._admitted if other.rank < turn.rank]
            if turn.time_left < math.inf:
                self._check_estimate(turn, running, queued)
            if queued or len(running) >= max(self._cores, 2):
                return False
            del self._waiting[turn]
            self._admitted.append(turn)
            self._wake_next()
            return True

    def _check_estimate(self, turn: Turn, running: Sequence[Turn], queued: Sequence[Turn]) -> None:
        own = self._work_left(turn)
        left = self._cores * max(turn.time_left, 0)
        before = sum(map(self._work_left, running)) + _HOPE * sum(map(self._work_left, queued))
        if (running or queued) and before + _CAUTION * own > left:
            raise OutOfTimeError("The local models are too busy to meet Limits(deadline=...).")
        if own > _HOPELESS * left:
            # The estimate is lowered, or one that is too high would never be measured again.
            spent, size = self._usual_cost[turn.kind]
            self._usual_cost[turn.kind] = _MEMORY * spent, size
            raise OutOfTimeError("The local models need more time for these nodes than Limits(deadline=...) gives.")

    def _work_left(self, turn: Turn) -> float:
        """Seconds on one core. Nothing until a turn of its kind has been measured."""
        seconds, size = self._usual_cost.get(turn.kind, (0.0, 1.0))
        return max(0.0, turn.size * seconds / size - turn.spent)

    def _leave(self, turn: Turn, cost: float | None) -> None:
        with self._lock:
            if self._waiting.pop(turn, None) is None:
                self._admitted.remove(turn)
            if cost:
                seconds, size = self._usual_cost.get(turn.kind, (0.0, 0.0))
                # The start of a burst slows one grading greatly, which says little of the next.
                cost = min(cost, _SURPRISE * turn.size * seconds / size) if seconds else cost
                self._usual_cost[turn.kind] = _MEMORY * seconds + cost, _MEMORY * size + turn.size
            self._wake_next()

    def _wake_next(self) -> None:
        if self._waiting:
            self._waiting[min(self._waiting, key=lambda turn: turn.rank)].set()


_schedulers: dict[int, Scheduler] = {}
_creating = threading.Lock()


def scheduler() -> Scheduler:
    """This process's. A forked child inherits its parent's, but none of the threads."""
    pid = os.getpid()
    if pid not in _schedulers:
        with _creating:
            _schedulers[pid] = _schedulers.get(pid) or Scheduler(usable_cores())
    return _schedulers[pid]


_exiting = threading.Event()
_under_way: dict[Future[None], int] = {}
"""Each call into ONNX Runtime, with the id of its process."""


@contextmanager
def delaying_exit() -> Iterator[None]:
    """For a call into ONNX Runtime, during which Python would abort if it ended. None starts once exit has begun."""
    call: Future[None] = Future()
    _under_way[call] = os.getpid()
    try:
        if _exiting.is_set():
            raise OutOfTimeError("The local models have stopped, because the process is exiting.")
        yield
    finally:
        del _under_way[call]
        call.set_result(None)


@atexit.register
def _finish_calls() -> None:
    _exiting.set()
    wait([call for call, pid in _under_way.copy().items() if pid == os.getpid()], _EXIT_WAIT)


def usable_cores() -> int:
    """The cores that this process may run on, capped by its container's CPU limit."""
    import joblib  # type: ignore[import-untyped]  # Slow to import, and only the local models need it.

    return int(joblib.cpu_count())
