"""`llama_index_crag` under the import path that LlamaIndex's integrations use."""

from llama_index_crag import CorrectivePostprocessor, CorrectiveQueryEngine, Verdict, correction_of

__all__ = ["CorrectivePostprocessor", "CorrectiveQueryEngine", "Verdict", "correction_of"]
