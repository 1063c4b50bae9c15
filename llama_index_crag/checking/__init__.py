"""Checking an answer against its evidence."""

from llama_index_crag.checking.check import CheckAnswer

__all__ = ["CheckAnswer"]
