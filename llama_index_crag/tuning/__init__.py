"""Calibrating and evaluating graders on your own cases."""

from llama_index_crag.tuning.evaluation import Comparison, Evaluation, compare, evaluate

__all__ = ["Comparison", "Evaluation", "compare", "evaluate"]
