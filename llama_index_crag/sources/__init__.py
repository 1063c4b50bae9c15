"""Where to search when the retrieved nodes fall short."""

from llama_index_crag.sources.base import Source
from llama_index_crag.sources.retriever import RetrieverSource
from llama_index_crag.sources.tavily import TavilySource

__all__ = ["RetrieverSource", "Source", "TavilySource"]
