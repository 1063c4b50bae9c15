"""Conversations in which one bad turn does not poison the next."""

from llama_index_crag.chat.engine import CorrectiveChatEngine
from llama_index_crag.chat.facts import Fact, State
from llama_index_crag.chat.keeping import FactKeeper

__all__ = ["CorrectiveChatEngine", "Fact", "FactKeeper", "State"]
