"""The record as a LlamaIndex instrumentation event."""

from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.dispatcher import Dispatcher
from llama_index.core.instrumentation.event_handlers import NullEventHandler
from llama_index.core.instrumentation.events import BaseEvent

from llama_index_crag.monitoring.record import Record

_dispatcher = get_dispatcher(__name__)


class CorrectionEvent(BaseEvent):
    """Dispatched once for each query."""

    record: Record

    @classmethod
    def class_name(cls) -> str:
        return "CorrectionEvent"


def dispatch(record: Record) -> None:
    _dispatcher.event(CorrectionEvent(record=record))


def has_handlers() -> bool:
    """Whether an event would reach anyone."""
    dispatcher: Dispatcher | None = _dispatcher
    while dispatcher:
        if any(type(handler) is not NullEventHandler for handler in dispatcher.event_handlers):
            return True
        dispatcher = dispatcher.parent if dispatcher.propagate else None
    return False
