"""Calibrating and evaluating graders on your own cases."""

from llama_index_crag.tuning.calibration import Calibration, CalibrationError, calibrate, load_calibration
from llama_index_crag.tuning.cases import Case, CaseError, CasePassage, read_cases, write_cases
from llama_index_crag.tuning.evaluation import Comparison, Evaluation, compare, evaluate
from llama_index_crag.tuning.generating import agenerate_cases, generate_cases
from llama_index_crag.tuning.pairs import export_pairs
from llama_index_crag.tuning.reviewing import reviewed_case

__all__ = [
    "Calibration",
    "CalibrationError",
    "Case",
    "CaseError",
    "CasePassage",
    "Comparison",
    "Evaluation",
    "agenerate_cases",
    "calibrate",
    "compare",
    "evaluate",
    "export_pairs",
    "generate_cases",
    "load_calibration",
    "read_cases",
    "reviewed_case",
    "write_cases",
]
