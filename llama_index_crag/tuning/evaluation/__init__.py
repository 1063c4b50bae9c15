"""Measuring the corrective loop on labelled cases."""

from llama_index_crag.tuning.evaluation.comparing import Comparison, compare
from llama_index_crag.tuning.evaluation.evaluating import Evaluation, evaluate

__all__ = ["Comparison", "Evaluation", "compare", "evaluate"]
