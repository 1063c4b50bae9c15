"""Where to search when the retrieved nodes fall short."""

from llama_index_crag.sources.base import Source
from llama_index_crag.sources.function import FunctionSource
from llama_index_crag.sources.guard import Budget, Guard, GuardedSource
from llama_index_crag.sources.retriever import RetrieverSource
from llama_index_crag.sources.tavily import TavilySource
from llama_index_crag.sources.wikipedia import WikipediaSource

__all__ = [
    "Budget",
    "FunctionSource",
    "Guard",
    "GuardedSource",
    "RetrieverSource",
    "Source",
    "TavilySource",
    "WikipediaSource",
]
