"""Cutting passages into strips, choosing those that matter, and putting them together again."""

from llama_index_crag.strips.overlap import score_by_overlap
from llama_index_crag.strips.passage import Passage
from llama_index_crag.strips.recomposing import GAP, recompose
from llama_index_crag.strips.refiner import Kept, Refiner

__all__ = ["GAP", "Kept", "Passage", "Refiner", "recompose", "score_by_overlap"]
