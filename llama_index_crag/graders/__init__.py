"""Graders judge whether nodes answer a question."""

from llama_index_crag.graders.base import Grade, Grader
from llama_index_crag.graders.cascade import CascadeGrader
from llama_index_crag.graders.llm import LLMGrader
from llama_index_crag.graders.local import LocalGrader
from llama_index_crag.verdict import Thresholds

__all__ = ["CascadeGrader", "Grade", "Grader", "LLMGrader", "LocalGrader", "Thresholds"]
