"""Loading each model once for the process, and trying again after a failure."""

import os
import sys
import threading
import time
from concurrent.futures import ALL_COMPLETED, FIRST_EXCEPTION, Future, wait

from llama_index_crag.encoder.cache import converted, entry_of
from llama_index_crag.encoder.hub import HubUnavailableError
from llama_index_crag.encoder.model import Model
from llama_index_crag.encoder.spec import SMALL_JUDGE, ModelSpec, announce_downloads
from llama_index_crag.errors import ModelError
from llama_index_crag.runtime.calls import start_thread
from llama_index_crag.runtime.scope import time_left
from llama_index_crag.runtime.secrets import without_keys

_FIRST_PAUSE = 5.0
"""Seconds before the second attempt. The pause doubles after each failure."""
_LONGEST_PAUSE = 120.0

_models: dict[ModelSpec, Model] = {}
# By process, since a forked child inherits the loaded models but none of the threads that load others.
_loaders: dict[tuple[int, ModelSpec], "_Loader"] = {}


def load_models(*specs: ModelSpec, retry: bool = False) -> list[Model]:
    """The named models, loaded side by side at first use. The deadline ends the wait, but not the loading.

    Raises ModelError. A failure is repeated at once until a later attempt succeeds. With `retry`, that attempt is made
    now and waited for.
    """
    if missing := [spec for spec in specs if spec not in _models]:
        pid = os.getpid()
        announce_downloads(spec for spec in missing if (pid, spec) not in _loaders and not entry_of(spec).is_dir())
        attempts = [_loaders.setdefault((pid, spec), _Loader(spec)).attempt(retry) for spec in missing]
        ended, running = wait(attempts, time_left(), ALL_COMPLETED if retry else FIRST_EXCEPTION)
        for attempt in attempts:
            error = attempt.exception() if attempt in ended else None
            if error:
                raise ModelError(str(error)) from error.__cause__
        if running:
            raise ModelError("The models were still loading at the deadline. Call warmup() before the first query.")
    return [_models[spec] for spec in specs]


class _Loader:
    """The attempts to load one model. Each runs on a thread of its own, for which exit does not wait."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._lock = threading.Lock()
        self._latest: Future[None] | None = None
        self._hub_failure: Future[None] | None = None
        """The attempt whose error queries get at once, while further ones are made in the background."""
        self._pause = self._due = 0.0

    def attempt(self, retry: bool) -> Future[None]:
        """The attempt whose outcome the caller gets. It is started now if one is due."""
        with self._lock:
            if self._hub_failure and not retry:
                return self._hub_failure
            has_failed = self._latest and self._latest.done() and self._latest.exception()
            if self._latest is None or (has_failed and (retry or time.monotonic() >= self._due)):
                self._latest = start_thread(self._load)
            return self._latest

    def _load(self) -> None:
        try:
            _models[self._spec] = Model(converted(self._spec), self._spec.providers)
        except Exception as error:  # ONNX Runtime and tokenizers raise bare Exceptions.
            is_hub_down = isinstance(error, HubUnavailableError)
            self._plan_next_attempt(is_hub_down)
            options = (value for _, options in self._spec.providers for _, value in options)
            message = without_keys(_explain_failure(self._spec, error), *options, shortest=8)
            raise ModelError(f"{message} It is retried in the background." if is_hub_down else message) from error
        with self._lock:
            self._hub_failure = None

    def _plan_next_attempt(self, is_hub_down: bool) -> None:
        with self._lock:
            self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            self._due = time.monotonic() + self._pause
            self._hub_failure = self._latest if is_hub_down else None
            if is_hub_down:  # An attempt may then hang, so no query should be the one to make it.
                timer = threading.Timer(self._pause, self._follow_up, [self._latest])
                timer.daemon = True
                timer.start()

    def _follow_up(self, failed: Future[None]) -> None:
        with self._lock:
            if self._latest is failed:  # Otherwise a `warmup()` has tried since.
                self._latest = start_thread(self._load)


def _explain_failure(spec: ModelSpec, error: Exception) -> str:
    if isinstance(error, ModelError):
        return str(error)
    if isinstance(error, ImportError):
        return _explain_failed_import(error)
    if isinstance(error, OSError):
        return f"Could not load {spec.source}: {error}. Check the disk, or set CRAG_CACHE_DIR to another folder."
    cause = f"its configuration lacks {error}" if isinstance(error, KeyError) else error
    remedy = "Name a BERT, RoBERTa, XLM-RoBERTa or ELECTRA checkpoint that fits, or an ONNX export of another model."
    if spec.head == "judge":
        remedy = f"Name a Flan-T5 checkpoint, such as {SMALL_JUDGE}, or pass judge=None."
    return f"Could not load {spec.source}: {cause}. {remedy}"


def _explain_failed_import(error: ImportError) -> str:
    """No other checkpoint would help. On Windows, the usual cause is a missing or old Visual C++ runtime."""
    remedy = "Reinstall it, as in: pip install --force-reinstall onnxruntime onnx tokenizers"
    if sys.platform == "win32" and not isinstance(error, ModuleNotFoundError):
        remedy = "Install the latest Microsoft Visual C++ Redistributable, which ONNX Runtime needs, and start again."
    return f"A library that runs the local models cannot be imported ({error}). {remedy}"
