"""Web search through Tavily."""

from llama_index_crag.sources.tavily.source import TavilySource

__all__ = ["TavilySource"]
