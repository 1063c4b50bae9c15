"""Thresholds that keep to a user's bounds on new cases."""

from llama_index_crag.tuning.calibration.calibrating import calibrate
from llama_index_crag.tuning.calibration.result import Calibration
from llama_index_crag.tuning.calibration.stored import load_calibration
from llama_index_crag.tuning.calibration.targets import CalibrationError

__all__ = ["Calibration", "CalibrationError", "calibrate", "load_calibration"]
