"""Loading a saved calibration."""

import logging
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from llama_index_crag.codec import from_plain
from llama_index_crag.encoder.spec import READER
from llama_index_crag.graders import Grader, LexicalGrader, LocalGrader
from llama_index_crag.tuning.calibration.identity import Identity, as_first_released, models_of, uncalibrated
from llama_index_crag.tuning.calibration.result import FORMAT, Calibration, Fit, contents
from llama_index_crag.tuning.calibration.targets import CalibrationError

logger = logging.getLogger(__name__)


def load_calibration(path: str | os.PathLike[str], grader: Grader | None = None) -> Calibration:
    """Load onto the grader that was calibrated. The local presets and the lexical grader need not be given.

    A calibration of the first release's `LocalGrader()` gets that grader again, so that its bounds still hold.
    """
    fit = read(path)
    asked = _built_in(fit.identity) if grader is None else uncalibrated(grader)
    base = _with_models(asked, fit.identity.models) or asked
    if (given := Identity.of(base)).version != fit.identity.version:
        other = "other settings or models" if str(given) == str(fit.identity) else str(given)
        raise CalibrationError(
            f"{path} was made for {fit.identity}, and its bounds do not hold for {other}. "
            "Use the grader that was calibrated, or calibrate again."
        )
    if base is not asked:
        _advise_calibrating_again(str(path))
    return fit.onto(base)


def read(path: str | os.PathLike[str]) -> Fit:
    if not Path(path).expanduser().exists():
        raise FileNotFoundError(
            f"There is no calibration at {path}. Check the path, or make one with `crag calibrate`."
        )
    if (data := contents(Path(path).expanduser())) is None:
        raise CalibrationError(f"{path} is no calibration. Make one with `crag calibrate`.")
    if data.get("format") != FORMAT:
        raise CalibrationError(f"{path} has format {data.get('format')!r}, not {FORMAT}. Upgrade, or calibrate again.")
    try:
        fit = from_plain(Fit, data)
        if None in (fit.identity, fit.targets, fit.scoring, fit.cuts, fit.curve, fit.evidence):
            raise ValueError("a part is missing")
        if fit.onto(LexicalGrader()).to_dict().keys() - data.keys():
            raise ValueError("a part is missing")
    except (TypeError, ValueError, LookupError) as error:
        raise CalibrationError(f"{path} is damaged ({error}). Calibrate again.") from None
    return fit


def _with_models(grader: Grader, models: tuple[str, ...]) -> Grader | None:
    """The grader, or else what its arguments made in the first release, if that has these models."""
    if models_of(grader) == models:
        return grader
    if READER not in models:
        return None
    released = as_first_released(grader)
    return released if models_of(released) == models else None


@cache
def _advise_calibrating_again(path: str) -> None:
    logger.warning(
        "%s was made for the earlier local grader, which is therefore in use and decides as it did. Today's grader "
        "loses far fewer answers, so calibrating again would do better: run `crag calibrate` on your cases.",
        path,
    )


def _presets() -> Iterator[Grader]:
    """One at a time, so that the first release's grader is loaded only if it may be needed."""
    yield from (LexicalGrader(), LocalGrader(judge=None), LocalGrader())
    yield from (LocalGrader.small(), LocalGrader.multilingual())


def _built_in(identity: Identity) -> Grader:
    for grader in _presets():
        if type(grader).__name__ == identity.kind and _with_models(grader, identity.models):
            return grader
    raise CalibrationError(
        f"This calibration was made for {identity}. Pass that grader: load_calibration(path, grader)."
    )
