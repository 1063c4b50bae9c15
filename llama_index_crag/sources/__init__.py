"""Where to search when the retrieved nodes fall short."""

from llama_index_crag.sources.base import Source
from llama_index_crag.sources.tavily import TavilySource

__all__ = ["Source", "TavilySource"]
