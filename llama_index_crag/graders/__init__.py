"""Graders, which score each node from 0 to 1 on whether it answers the question.

`LocalGrader` is the default, and calls no LLM. `LLMGrader` needs no download. `CascadeGrader` joins the two, so that
the LLM is asked only where the local models are unsure. To write your own, subclass `Grader`.
"""

from llama_index_crag.graders.base import Grade, Grader
from llama_index_crag.graders.cached import CachedGrader
from llama_index_crag.graders.cascade import CascadeGrader
from llama_index_crag.graders.ensemble import EnsembleGrader
from llama_index_crag.graders.lexical import LexicalGrader
from llama_index_crag.graders.llm import LLMGrader
from llama_index_crag.graders.llm_prompt import Example
from llama_index_crag.graders.local import LocalGrader
from llama_index_crag.graders.reranker import RerankerGrader
from llama_index_crag.verdict import Thresholds

__all__ = [
    "CachedGrader",
    "CascadeGrader",
    "EnsembleGrader",
    "Example",
    "Grade",
    "Grader",
    "LLMGrader",
    "LexicalGrader",
    "LocalGrader",
    "RerankerGrader",
    "Thresholds",
]
