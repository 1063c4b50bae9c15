"""Corrective RAG for LlamaIndex: grade what was retrieved, trim it, search a fallback, or refuse."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from llama_index_crag.encoder.telemetry import switch_off_telemetry as _switch_off_telemetry

_switch_off_telemetry()

if TYPE_CHECKING:
    from llama_index_crag.checking import CheckAnswer as CheckAnswer
    from llama_index_crag.citations import cited_spans as cited_spans
    from llama_index_crag.correction.carrier import correction_of as correction_of
    from llama_index_crag.correction.carrier import corrections_of as corrections_of
    from llama_index_crag.correction.limits import Limits as Limits
    from llama_index_crag.correction.policy import Policy as Policy
    from llama_index_crag.correction.record import Correction as Correction
    from llama_index_crag.engine import CorrectiveQueryEngine as CorrectiveQueryEngine
    from llama_index_crag.errors import CragError as CragError
    from llama_index_crag.errors import NoCorrectionError as NoCorrectionError
    from llama_index_crag.freshness import Freshness as Freshness
    from llama_index_crag.postprocessor import CorrectivePostprocessor as CorrectivePostprocessor
    from llama_index_crag.privacy import Privacy as Privacy
    from llama_index_crag.strips import Refiner as Refiner
    from llama_index_crag.tenancy import tenant as tenant
    from llama_index_crag.tools import CorrectiveTool as CorrectiveTool
    from llama_index_crag.verdict import Thresholds as Thresholds
    from llama_index_crag.verdict import Verdict as Verdict

# Names load at first use, because importing LlamaIndex takes over a second and `crag --help` must not wait for it.
_HOMES = {
    "CheckAnswer": "checking",
    "Correction": "correction.record",
    "CorrectivePostprocessor": "postprocessor",
    "CorrectiveQueryEngine": "engine",
    "CorrectiveTool": "tools",
    "CragError": "errors",
    "Freshness": "freshness",
    "Limits": "correction.limits",
    "NoCorrectionError": "errors",
    "Policy": "correction.policy",
    "Privacy": "privacy",
    "Refiner": "strips",
    "Thresholds": "verdict",
    "Verdict": "verdict",
    "cited_spans": "citations",
    "correction_of": "correction.carrier",
    "corrections_of": "correction.carrier",
    "tenant": "tenancy",
}
_PACKAGES = ("graders", "monitoring", "sources", "stores", "tuning")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_PACKAGES]
