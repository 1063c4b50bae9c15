"""Handing each query's record to sinks."""

import inspect
import os
from collections.abc import Callable
from typing import Self

from llama_index_crag.correction.record import Correction
from llama_index_crag.keys import describe
from llama_index_crag.monitoring import event
from llama_index_crag.monitoring.jsonl import JsonLines
from llama_index_crag.monitoring.record import Record, record_of
from llama_index_crag.warnings_log import WarningsLog

Sink = Callable[[Record], object]


class Monitor:
    """Gives one record for each query to each sink, and to LlamaIndex's event handlers.

    Args:
        sinks: paths of JSON Lines files, or functions of a record. They run on the query's thread, so keep them quick.
        text: whether records hold questions, passages, answers, search queries, reasons and error messages.
    """

    def __init__(self, *sinks: Sink | str | os.PathLike[str], text: bool = False) -> None:
        if not isinstance(text, bool):
            raise TypeError(f"text= takes True or False, not {type(text).__name__}.")
        self.sinks = tuple(map(_sink, sinks))
        self.text = text
        self._log = WarningsLog()

    def __deepcopy__(self, memo: object) -> Self:
        """A copied postprocessor reports to the same sinks."""
        return self

    @property
    def listening(self) -> bool:
        return bool(self.sinks) or event.has_handlers()

    def observe(self, correction: Correction, answer: str | None = None, failure: str = "") -> None:
        """Never raises. Each sink gets a record of its own, which it may change."""
        time = None
        for sink in (*self.sinks, event.dispatch) if event.has_handlers() else self.sinks:
            try:
                record = record_of(correction, text=self.text, answer=answer, failure=failure)
                record["time"] = time = time or record["time"]
                sink(record)
            except Exception as error:
                name = getattr(sink, "__name__", type(sink).__name__)
                self._log.warn(f"The sink {name} failed, and misses a record: {describe(error)}")


def _sink(sink: object) -> Sink:
    if isinstance(sink, str | os.PathLike):
        return JsonLines(sink)
    if not callable(sink) or isinstance(sink, type):
        raise TypeError(f"A sink is a path or a function of one record, not {type(sink).__name__}.")
    if inspect.iscoroutinefunction(sink) or inspect.iscoroutinefunction(type(sink).__call__):
        raise TypeError("A sink is never awaited. Pass a plain function, such as one that puts the record on a queue.")
    return sink
