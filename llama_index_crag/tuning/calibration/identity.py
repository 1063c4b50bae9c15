"""Which grader a calibration belongs to."""

from copy import copy
from dataclasses import dataclass
from typing import Self

from llama_index_crag.graders import CachedGrader, CascadeGrader, Grader, LLMGrader, LocalGrader, RerankerGrader
from llama_index_crag.graders.cached import uncached
from llama_index_crag.graders.calibrated import CalibratedGrader
from llama_index_crag.graders.versions import settings_of


@dataclass(frozen=True)
class Identity:
    kind: str
    version: str
    models: tuple[str, ...]

    @classmethod
    def of(cls, grader: Grader) -> Self:
        grader = uncached(grader)
        return cls(type(grader).__name__, grader.version, models_of(grader))

    def __str__(self) -> str:
        return self.kind + (f" ({', '.join(self.models)})" if self.models else "")


def models_of(part: object) -> tuple[str, ...]:
    if isinstance(part, LocalGrader):
        return tuple(spec.source for spec in part.models)
    if isinstance(part, LLMGrader | RerankerGrader):
        settings = settings_of(part.llm if isinstance(part, LLMGrader) else part.reranker)
        return (str(settings.get("model") or settings.get("model_name") or settings["class"]),)
    inner = vars(part).values() if isinstance(part, Grader) else part if isinstance(part, tuple) else ()
    return tuple(model for each in inner for model in models_of(each))


def uncalibrated(grader: Grader) -> Grader:
    if not isinstance(grader, Grader):
        raise TypeError(f"grader must be a Grader, such as LocalGrader(); got {type(grader).__name__}.")
    return uncalibrated(grader.base) if isinstance(grader, CalibratedGrader) else grader


def as_first_released(grader: Grader) -> Grader:
    """A grader like this one, in which each local grader is what its arguments made in the first release."""
    if isinstance(grader, LocalGrader):
        return grader.as_first_released()
    changed: dict[str, object] = {}
    for name, part in vars(grader).items():
        if isinstance(part, Grader):
            changed[name] = as_first_released(part)
        elif type(part) in (tuple, list) and part and all(isinstance(each, Grader) for each in part):
            changed[name] = type(part)(map(as_first_released, part))
    if not changed:
        return grader
    twin = copy(grader)
    vars(twin).update(changed)
    if isinstance(twin, CachedGrader):
        twin.unsure = twin.grader.unsure
    return twin


def with_band(grader: Grader, band: tuple[float, ...] | None) -> Grader:
    """A cascade like this one with another band. The given one is left as it is."""
    if band and isinstance(grader, CachedGrader):
        return CachedGrader(with_band(grader.grader, band), grader.store, grader.ttl)
    if band and isinstance(grader, CascadeGrader):
        cascade = CascadeGrader(grader.first, grader.second, unsure=(band[0], band[1]))
        cascade.thresholds = grader.thresholds
        return cascade
    return grader
