"""Watching queries. Pass a `Monitor` as `monitor=` to log them, and `write_report` turns the log into a page."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llama_index_crag.monitoring.log import JsonLines as JsonLines
    from llama_index_crag.monitoring.log import read_log as read_log
    from llama_index_crag.monitoring.monitor import CorrectionEvent as CorrectionEvent
    from llama_index_crag.monitoring.monitor import Metrics as Metrics
    from llama_index_crag.monitoring.monitor import Monitor as Monitor
    from llama_index_crag.monitoring.report import write_report as write_report

# Names load at first use, so that reading a log does not import LlamaIndex.
_HOMES = {
    "CorrectionEvent": "monitor",
    "JsonLines": "log",
    "Metrics": "monitor",
    "Monitor": "monitor",
    "read_log": "log",
    "write_report": "report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
