"""From signals to a score: the one place where they are weighed."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from llama_index_crag.graders.local import scoring
from llama_index_crag.graders.local.scoring import probability as probability

TWO_STEP_FLOOR = 0.25
"""The reader rejects each half of a two-step answer. This keeps both above the shipped Incorrect threshold."""
_TYPICAL_RELEVANCE = 3.0
_FIRM_NO = -8.0
_SHORTEST = -0.5
"""Shorter questions count as this long, so that relevance never comes to count against a passage."""
_OFF_TOPIC = -4.0
_DOUBTFUL = 0.4


def features(signals: Mapping[str, float]) -> dict[str, float]:
    """The terms of the logistic model."""
    relevance, closed = signals["relevance"] - _TYPICAL_RELEVANCE, signals["closed"]
    answer = signals["answer"] * (1 - closed)
    return {
        "bias": 1.0,
        "relevance": relevance,
        "answer": answer,
        "firm_no": min(answer - _FIRM_NO, 0.0),
        "relevance_by_length": relevance * max(signals["length"], _SHORTEST),
        "closed": closed,
        "second": signals["second"],
        "crowd": signals["crowd"],
        "conflict": signals["conflict"] * (1 - closed),
        "missing_names": signals["missing_names"],
    }


@dataclass(frozen=True)
class Weights(scoring.Weights):
    """A weight for some of the `features`, by name. The score is the logistic function of their sum."""

    features = staticmethod(features)

    def score(self, signals: Mapping[str, float]) -> float:
        terms = features(signals)
        chance = probability(sum(weight * terms[name] for name, weight in self.values.items()))
        if signals["length"] <= 0:  # Here relevance weighs too little to reject an unrelated passage by itself.
            chance = min(chance, probability((signals["relevance"] - _OFF_TOPIC) / 2))
        if signals["closed"] and signals["conflict"]:
            chance = min(chance, _DOUBTFUL)  # "Was it founded in 1999?": the rival year may be the answer.
        if signals.get("two_step"):
            chance = max(chance, TWO_STEP_FLOOR + chance / 20)
        return max(chance, signals.get("gist", 0.0))

    def handicap(self, clues: Mapping[str, float]) -> float:
        """What a passage's clues cost it, in the cross-encoder's logits."""
        cost = sum(self.values.get(name, 0.0) * value for name, value in clues.items())
        return -cost / max(self.values.get("relevance", 0.0), 0.1)


@cache
def shipped() -> Mapping[str, Any]:
    """The fitted weights and thresholds of each preset, and the weights of strips."""
    fitted: dict[str, Any] = json.loads(files(__package__).joinpath("weights.json").read_text(encoding="utf-8"))
    return fitted
