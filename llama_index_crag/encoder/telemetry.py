"""Keeping ONNX Runtime from reporting to Microsoft, which its official builds do by default."""

import logging
import os
import sys
from functools import cache
from types import ModuleType

logger = logging.getLogger(__name__)

_SWITCH = "ORT_DISABLE_TELEMETRY"
_imported_too_early = False


def switch_off_telemetry() -> None:
    """Set the variable that ONNX Runtime reads once, when it is imported. A value that the user set stands."""
    global _imported_too_early
    if not os.environ.get(_SWITCH):
        _imported_too_early = "onnxruntime" in sys.modules
        os.environ[_SWITCH] = "1"


@cache
def import_onnxruntime() -> ModuleType:
    """ONNX Runtime, with one warning if the application imported it before the telemetry was switched off."""
    import onnxruntime

    if _imported_too_early:
        onnxruntime.disable_telemetry_events()
        logger.warning(
            "onnxruntime was imported before llama_index_crag, so it may send usage data to Microsoft, and a forked "
            "worker may hang at exit. Set %s=1 in the environment, or import llama_index_crag first.",
            _SWITCH,
        )
    module: ModuleType = onnxruntime
    return module
