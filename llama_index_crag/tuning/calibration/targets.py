"""What a user can ask for."""

from dataclasses import asdict, dataclass
from numbers import Real

RISK = 0.05
"""The chance that any of a calibration's bounds is wrong."""


class CalibrationError(ValueError):
    """The bounds cannot be shown with these cases, or a saved calibration cannot be used."""


@dataclass(frozen=True)
class Targets:
    max_false_correct: float | None = None
    max_discarded: float | None = None
    max_escalated: float | None = None
    min_precision: float | None = None

    def __post_init__(self) -> None:
        for name, share in self.asked.items():
            if not isinstance(share, Real) or not 0 < share < 1:
                raise CalibrationError(f"{name} is a share above 0 and below 1, such as 0.1 for 10%; got {share!r}.")
            object.__setattr__(self, name, float(share))

    @property
    def asked(self) -> dict[str, float]:
        return {name: share for name, share in asdict(self).items() if share is not None}

    @property
    def risk_each(self) -> float:
        return RISK / max(len(self.asked), 1)
