"""Wikipedia, or any other MediaWiki."""

from llama_index_crag.sources.wikipedia.source import WikipediaSource

__all__ = ["WikipediaSource"]
