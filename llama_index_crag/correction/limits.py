"""How long a correction may take, and how large its input may be."""

from dataclasses import dataclass

from pydantic import PositiveInt

from llama_index_crag.runtime.options import Seconds, checked


@checked
@dataclass(frozen=True)
class Limits:
    """Bounds on the time that one correction may take, and on the size of its input.

    Args:
        deadline: Seconds for the whole correction, after which it returns the best that it has. Retrieval and
            generation are not included, and a search after a gap gets this time again. A query that the local models
            cannot grade in time gets a rough grade or none, which `Correction.load` shows. A sync call that is
            abandoned runs on in the background, and may still be billed. By default there is no deadline.
        max_question: The most characters that a question may have. A longer one raises ValueError at once.
        max_node: The most characters that a node may have. A longer one counts as "could not grade". If it also has
            over 100,000 characters, only its most promising parts are passed on.
        max_nodes: The most nodes of one retrieval or search that are graded. The rest count as "could not grade".
    """

    deadline: Seconds | None = None
    max_question: PositiveInt = 20_000
    max_node: PositiveInt = 100_000
    max_nodes: PositiveInt = 200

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
        if len(text) > self.max_node:
            return f"the node has more characters than Limits(max_node={self.max_node})"
        return ""
