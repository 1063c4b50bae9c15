"""A calibration, and what it says about itself."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from llama_index_crag.codec import to_plain
from llama_index_crag.graders import Grader
from llama_index_crag.graders.calibrated import CalibratedGrader, Curve, Scoring
from llama_index_crag.tuning.calibration.identity import Identity, with_band
from llama_index_crag.tuning.calibration.outcomes import Rates
from llama_index_crag.tuning.calibration.targets import RISK, CalibrationError, Targets
from llama_index_crag.verdict import Thresholds

FORMAT = 1
KIND = "crag-calibration"
_MAX_BYTES = 1_000_000


@dataclass(frozen=True)
class Evidence:
    """The random cases that the thresholds were chosen on. Rates on them flatter; only the bounds are promised."""

    answerable: int
    unanswerable: int
    model_labelled: int
    set_aside: int
    """Further random cases, spent on the weights or the band."""
    review: int
    """Cases that were not drawn at random, and so count for no bound."""
    ungraded: int
    before: Rates
    after: Rates
    escalated: float | None = None


@dataclass(frozen=True)
class Fit:
    """All that is saved."""

    identity: Identity
    targets: Targets
    scoring: Scoring
    cuts: Thresholds
    curve: Curve
    band: tuple[float, ...] | None
    evidence: Evidence

    def onto(self, base: Grader, trade_off: tuple[Rates, ...] = ()) -> "Calibration":
        grader = CalibratedGrader(with_band(base, self.band), self.scoring, self.cuts, self.curve)
        return Calibration(grader, self, trade_off)


@dataclass(frozen=True, repr=False)
class Calibration:
    """`grader` is ready to use. `trade_off` has the rates as both thresholds rise together; it is not saved."""

    grader: CalibratedGrader
    fit: Fit
    trade_off: tuple[Rates, ...] = ()

    @property
    def thresholds(self) -> Thresholds:
        """On the scale of `confidence`."""
        return self.grader.thresholds

    def to_dict(self) -> dict[str, Any]:
        return {"kind": KIND, "format": FORMAT, **to_plain(self.fit), "thresholds": to_plain(self.thresholds)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON. An earlier calibration is replaced; any other file is an error."""
        path = Path(path).expanduser()
        check_replaceable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid4().hex}.tmp")
        try:
            draft.write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def summary(self) -> str:
        rates = [f"  {name:<20}{old:>7}{new:>8}" for name, old, new in self.comparison()]
        return "\n".join([*self.promises(), "On these cases, before and after:", *rates, *self.notes()])

    def promises(self) -> list[str]:
        fit, seen = self.fit, self.fit.evidence
        cases = seen.answerable + seen.unanswerable
        bounds = ", ".join(f"{name}={share:g}" for name, share in fit.targets.asked.items())
        lines = [
            f"Calibrated {fit.identity} on {cases} cases ({seen.answerable} answerable).",
            f"With {1 - RISK:.0%} confidence, on new cases like these: {bounds}." if bounds else "No bound was asked.",
            f"Correct from confidence {self.thresholds.correct:.3f}; Incorrect below {self.thresholds.incorrect:.3f}.",
        ]
        if fit.band and seen.escalated is not None:
            low, high = fit.band
            lines.append(f"The second grader gets first scores from {low:.3f} to {high:.3f}: {seen.escalated:.0%}.")
        return lines

    def notes(self) -> list[str]:
        """The limits of the promises."""
        fit, seen = self.fit, self.fit.evidence
        cases = seen.answerable + seen.unanswerable
        notes = {
            f"Confidence is fitted for traffic in which {seen.answerable / cases:.0%} is answerable.": (
                fit.curve != Curve()
            ),
            '"Before" is the first grader alone.': fit.band,
            "The grader's weights were refitted.": fit.scoring.weights,
            f"{seen.set_aside} more cases were set aside for fitting, and are not counted above.": seen.set_aside,
            f"{seen.review} cases were not drawn at random, and count for no bound.": seen.review,
            f"{seen.ungraded} cases had ungraded passages. The bounds assume that this stays as common.": seen.ungraded,
            f"{seen.model_labelled} cases are model-labelled: the bounds cover such questions and labels only, "
            "not your users' questions.": seen.model_labelled,
        }
        return [note for note, applies in notes.items() if applies]

    def comparison(self) -> list[tuple[str, str, str]]:
        """Each rate's name, and its percentage before and after."""
        before, after = to_plain(self.fit.evidence.before), to_plain(self.fit.evidence.after)
        return [(name.replace("_", " "), _percent(before[name]), _percent(after[name])) for name in before]

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return f"Calibration({self.fit.identity}, {self.thresholds})"


def contents(path: Path) -> dict[str, Any] | None:
    """None for a file that is no calibration."""
    with path.open("rb") as file:
        try:
            data = json.loads(file.read(_MAX_BYTES))
        except (ValueError, RecursionError):
            return None
    return data if isinstance(data, dict) and data.get("kind") == KIND else None


def check_replaceable(path: Path) -> None:
    if path.exists() and (not path.is_file() or (path.stat().st_size and contents(path) is None)):
        raise CalibrationError(f"{path} exists and is no calibration, so it is left alone. Choose another name.")


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
