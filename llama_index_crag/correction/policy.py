"""What to do where the algorithm leaves a choice."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from numbers import Real
from typing import Literal, get_args, get_origin

from llama_index.core.schema import NodeWithScore


@dataclass(frozen=True)
class Policy:
    """
    Args:
        ambiguous: when the final verdict is Ambiguous, "answer" from what there is, or "refuse".
        ungraded: when the nodes could not be graded, "pass" them on unrefined, "refuse", or "raise" a `GradingError`.
        combine: the verdict on the retrieved nodes follows their "best" grade, or their "mean".
        trust_above: a retrieval with a retriever score above this is Correct, and is passed on ungraded and untrimmed.
    """

    ambiguous: Literal["answer", "refuse"] = "answer"
    ungraded: Literal["pass", "refuse", "raise"] = "pass"
    combine: Literal["best", "mean"] = "best"
    trust_above: float | None = None

    def __post_init__(self) -> None:
        for option in fields(self):
            value, allowed = getattr(self, option.name), get_args(option.type)
            if get_origin(option.type) is Literal and value not in allowed:
                raise ValueError(f"Policy({option.name}={value!r}) is not known; choose one of {allowed}.")
        limit: object = self.trust_above
        if limit is not None and (isinstance(limit, bool) or not isinstance(limit, Real) or math.isnan(limit)):
            raise ValueError(f"Policy(trust_above={limit!r}) must be a retriever score, such as 0.9, or None.")

    def trusts(self, nodes: Iterable[NodeWithScore]) -> bool:
        """Whether any node's retriever score is above `trust_above`."""
        limit = self.trust_above
        return limit is not None and any(node.score is not None and node.score > limit for node in nodes)
