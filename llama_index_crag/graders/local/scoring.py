"""From the models' signals to a score: the one place where they are weighed. `benchmarks/refit.py` fits the weights."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

from llama_index_crag.graders.scales import within
from llama_index_crag.verdict import Thresholds, Verdict

Signals = Mapping[str, float]

_SHORT_QUESTION = 6
"""Content words. On a longer question the judge, which learnt from short ones, and its names count for less."""
_NEVER_CORRECT = ("judged_no", "rival", "unjudged", "echo", "only_headings", "other_part_missing")
_NEVER_INCORRECT = ("on_topic", "beyond_models")


def probability(logit: float) -> float:
    return 0.5 + 0.5 * math.tanh(logit / 2)


@dataclass(frozen=True)
class Weights:
    """A weight for some of the `features`, by name, and the thresholds that give the scores their meaning."""

    values: Mapping[str, float]
    scale: Thresholds = field(default_factory=Thresholds)

    @staticmethod
    def features(signals: Signals) -> dict[str, float]:
        """The terms of the logistic model."""
        say = min(1.0, _SHORT_QUESTION / max(signals["words"], 1))
        return {
            "bias": 1.0,
            "relevance": signals["relevance"],
            "similarity": signals.get("similarity", 0.0),
            "judge": signals.get("judge", 0.0) * say,
            "missing_names": signals["missing_names"] * say,
        }

    def score(self, signals: Signals) -> float:
        """The logistic function of the weighted features, moved into another verdict's band where a rule says so."""
        terms = self.features(signals)
        chance = probability(sum(weight * terms[name] for name, weight in self.values.items()))
        verdict, low, high = self.scale.verdict(chance), self.scale.incorrect, self.scale.correct
        # A moved score still rises with the chance, so that confidence keeps ranking such nodes.
        if signals["off_topic"] and not signals["beyond_models"]:
            return low * chance
        if verdict is Verdict.CORRECT and any(signals[name] for name in _NEVER_CORRECT):
            return (
                within(high - 0.2 * (1 - chance) * high, Verdict.AMBIGUOUS, self.scale) if low < high else low * chance
            )
        if verdict is Verdict.INCORRECT and any(signals[name] for name in _NEVER_INCORRECT) and low < high:
            return within(low + 0.01 * chance, Verdict.AMBIGUOUS, self.scale)
        return chance


def preset_name(*, embedder: bool, judge: bool) -> str:
    """Each combination of models has weights and thresholds of its own."""
    return "+".join(["relevance", *["similarity"] * embedder, *["judge"] * judge])


def shipped_weights(*, embedder: bool, judge: bool) -> Weights:
    fitted = _shipped()[preset_name(embedder=embedder, judge=judge)]
    return Weights(fitted["weights"], Thresholds(fitted["correct"], fitted["incorrect"]))


@cache
def _shipped() -> Mapping[str, Any]:
    fitted: dict[str, Any] = json.loads(files(__package__).joinpath("weights.json").read_text(encoding="utf-8"))
    return fitted
