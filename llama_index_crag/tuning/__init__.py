"""Calibrating and evaluating graders on your own cases."""

from llama_index_crag.tuning.calibration import Calibration, CalibrationError, calibrate, load_calibration
from llama_index_crag.tuning.cases import Case, read_cases, write_cases
from llama_index_crag.tuning.evaluation import Comparison, Evaluation, compare, evaluate

__all__ = [
    "Calibration",
    "CalibrationError",
    "Case",
    "Comparison",
    "Evaluation",
    "calibrate",
    "compare",
    "evaluate",
    "load_calibration",
    "read_cases",
    "write_cases",
]
