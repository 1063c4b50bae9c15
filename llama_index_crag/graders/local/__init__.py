"""The default grader: three small models on the CPU, and a few fitted weights."""

from llama_index_crag.graders.local.grader import LocalGrader

__all__ = ["LocalGrader"]
