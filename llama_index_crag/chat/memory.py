"""A conversation's messages: where they are kept by default, who wrote them, and how many fit into a prompt."""

from collections.abc import Sequence
from typing import Any, Self

from llama_index.core.llms import ChatMessage, MessageRole
from llama_index.core.memory import BaseMemory
from pydantic import Field

from llama_index_crag.runtime.calls import Calls
from llama_index_crag.strips.refiner import count_tokens

_TOKENS_PER_MESSAGE = 5


class Transcript(BaseMemory):
    """Every message, in a list. LlamaIndex's own default starts a database and an event loop for each conversation."""

    messages: list[ChatMessage] = Field(default_factory=list)

    @classmethod
    def from_defaults(cls, **fields: Any) -> Self:
        return cls(**fields)

    def get(self, input: str | None = None, **options: Any) -> list[ChatMessage]:
        return self.get_all()

    def get_all(self) -> list[ChatMessage]:
        return list(self.messages)

    def put(self, message: ChatMessage) -> None:
        self.messages.append(message)

    def set(self, messages: list[ChatMessage]) -> None:
        self.messages = list(messages)

    def reset(self) -> None:
        self.messages = []


async def typed_by_user(calls: Calls, memory: BaseMemory, recalled: Sequence[ChatMessage]) -> list[str]:
    """The user's messages as they were stored. In the `recalled` ones, a memory may have added notes of its own."""
    try:
        messages: Sequence[ChatMessage] = await calls.either(memory.get_all, memory.aget_all)
    except (ValueError, NotImplementedError):  # A `VectorMemory` can only be searched, and adds nothing.
        messages = recalled
    return [message.content for message in messages if message.role == MessageRole.USER and message.content]


def tokens_in(messages: Sequence[ChatMessage]) -> int:
    return sum(count_tokens(message.content or "") + _TOKENS_PER_MESSAGE for message in messages)


def latest_that_fit(history: Sequence[ChatMessage], tokens: int) -> list[ChatMessage]:
    """The history less its oldest turns. System messages stay, since they hold instructions and memory blocks."""
    turns = [place for place, message in enumerate(history) if message.role != MessageRole.SYSTEM]
    excess = tokens_in(history) - tokens
    dropped: set[int] = set()
    for place in turns:
        is_mid_turn = bool(dropped) and history[place].role != MessageRole.USER
        if excess <= 0 and not is_mid_turn:
            break
        dropped.add(place)
        excess -= tokens_in([history[place]])
    return [message for place, message in enumerate(history) if place not in dropped]
