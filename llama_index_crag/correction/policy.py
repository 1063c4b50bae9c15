"""What to do where the algorithm leaves a choice."""

from dataclasses import dataclass, fields
from typing import Literal, get_args


@dataclass(frozen=True)
class Policy:
    """
    Args:
        ambiguous: when the final verdict is Ambiguous, "answer" from what there is, or "refuse".
        ungraded: when the nodes could not be graded, "pass" them on unrefined, "refuse", or "raise" a `GradingError`.
    """

    ambiguous: Literal["answer", "refuse"] = "answer"
    ungraded: Literal["pass", "refuse", "raise"] = "pass"

    def __post_init__(self) -> None:
        for option in fields(self):
            value, allowed = getattr(self, option.name), get_args(option.type)
            if value not in allowed:
                raise ValueError(f"Policy({option.name}={value!r}) is not known; choose one of {allowed}.")
