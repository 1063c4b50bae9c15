"""Loading a saved calibration."""

import os
from pathlib import Path

from llama_index_crag.codec import from_plain
from llama_index_crag.graders import Grader, LexicalGrader, LocalGrader
from llama_index_crag.tuning.calibration.identity import Identity, models_of, uncalibrated
from llama_index_crag.tuning.calibration.result import FORMAT, Calibration, Fit, contents
from llama_index_crag.tuning.calibration.targets import CalibrationError


def load_calibration(path: str | os.PathLike[str], grader: Grader | None = None) -> Calibration:
    """Load onto the grader that was calibrated. The local presets and the lexical grader need not be given."""
    fit = read(path)
    base = _built_in(fit.identity) if grader is None else uncalibrated(grader)
    if (given := Identity.of(base)).version != fit.identity.version:
        other = "other settings or models" if str(given) == str(fit.identity) else str(given)
        raise CalibrationError(
            f"{path} was made for {fit.identity}, and its bounds do not hold for {other}. "
            "Use the grader that was calibrated, or calibrate again."
        )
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


def _built_in(identity: Identity) -> Grader:
    for grader in (LocalGrader(), LocalGrader.small(), LocalGrader.multilingual(), LexicalGrader()):
        if (type(grader).__name__, models_of(grader)) == (identity.kind, identity.models):
            return grader
    raise CalibrationError(
        f"This calibration was made for {identity}. Pass that grader: load_calibration(path, grader)."
    )
