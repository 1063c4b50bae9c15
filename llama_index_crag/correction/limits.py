"""Bounds on one correction."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """
    Args:
        deadline: seconds for the whole correction, at which it returns the best that it has.
        max_question: characters. A longer question raises ValueError.
        max_node: characters. A longer node is "could not grade".
        max_nodes: nodes in one retrieval or search. Those after it are "could not grade".
    """

    deadline: float | None = None
    max_question: int = 20_000
    max_node: int = 100_000
    max_nodes: int = 200

    def __post_init__(self) -> None:
        for name in ("max_question", "max_node", "max_nodes"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise ValueError(f"Limits({name}={value!r}) must be a whole number of at least 1.")
        seconds = self.deadline
        if seconds is not None and (not isinstance(seconds, int | float) or not 0 < seconds < math.inf):
            raise ValueError(f"Limits(deadline={seconds!r}) must be a positive number of seconds, or None.")

    def check_question(self, question: str) -> None:
        if not isinstance(question, str):
            raise TypeError(f"The question must be a str, not {type(question).__name__}.")
        if not question.strip():
            raise ValueError("The question is blank, so there is nothing to retrieve or grade.")
        if len(question) > self.max_question:
            raise ValueError(
                f"The question has {len(question):,} characters, past Limits(max_question={self.max_question}). "
                "Shorten it, or raise the limit."
            )

    def excess(self, place: int, text: str) -> str:
        """Why the node at this place is not graded, or ""."""
        if place >= self.max_nodes:
            return f"there are more nodes than Limits(max_nodes={self.max_nodes})"
        return (
            f"the node has more characters than Limits(max_node={self.max_node})" if len(text) > self.max_node else ""
        )
