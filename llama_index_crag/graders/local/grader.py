"""`LocalGrader`. This module's name is part of the grader's version, which saved calibrations hold."""

import os
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Literal, Protocol, Self

from llama_index.core.schema import NodeWithScore

from llama_index_crag.encoder.model import load
from llama_index_crag.encoder.providers import Provider
from llama_index_crag.encoder.spec import (
    CROSS_ENCODER,
    EMBEDDER,
    JUDGE,
    MULTILINGUAL_CROSS_ENCODER,
    READER,
    Head,
    ModelSpec,
    Precision,
)
from llama_index_crag.graders.base import Grade, Grader
from llama_index_crag.graders.local.grading import JudgeGrading
from llama_index_crag.graders.local.scoring import Weights
from llama_index_crag.verdict import Thresholds

ModelName = str | os.PathLike[str]
OptionalModel = ModelName | Literal["auto"] | None


class _Grading(Protocol):
    """A way to grade with local models, and the numbers that were fitted for it."""

    @property
    def weights(self) -> Weights: ...
    def grade(self, question: str, nodes: Sequence[NodeWithScore], weights: Weights) -> list[Grade]: ...


class LocalGrader(Grader):
    """Finds the best windows with an embedder and a cross-encoder, and has a small instruction-tuned T5 judge them.

    Each model is a Hugging Face name or a folder, loaded at first use and shared by the whole process. All but the
    judge may also be an ONNX file.

    Args:
        cross_encoder: scores the relevance of the most similar windows.
        reader: giving it, even as None, selects the grader of the first release, which has an extractive reader and
            rules in place of the judge.
        judge: a Flan-T5 of any size. None is the light set-up, which is more easily fooled by a near miss.
        embedder: a mean-pooled sentence embedder. With None, the cross-encoder reads every window.
        precision: "int8" or "float32".
        providers: ONNX Runtime execution providers, each a name or `(name, options)`.
        thresholds: by default those fitted with the shipped weights.
    """

    # A cascade also asks about every lower score that is not plainly off topic, as those are marked as doubted.
    unsure: tuple[float, float] = (0.1, 0.55)

    def __init__(
        self,
        cross_encoder: ModelName = CROSS_ENCODER,
        reader: OptionalModel = "auto",
        *,
        judge: OptionalModel = "auto",
        embedder: OptionalModel = "auto",
        precision: Precision = "int8",
        providers: Sequence[Provider] | None = None,
        thresholds: Thresholds | None = None,
    ) -> None:
        if reader != "auto" and judge not in ("auto", None):
            raise ValueError("reader= selects the grader of the first release, which has no judge. Give only one.")

        def spec(model: OptionalModel, head: Head, auto: str | None) -> ModelSpec | None:
            name = auto if model == "auto" else model
            return None if name is None else ModelSpec.of(name, head, precision, providers)

        self.cross_encoder = ModelSpec.of(cross_encoder, "classification", precision, providers)
        has_default_pair = cross_encoder == CROSS_ENCODER and reader in ("auto", READER)
        released = spec(reader, "answer", READER), spec(embedder, "embedding", EMBEDDER if has_default_pair else None)
        # What the same arguments meant in the first release, if it took them.
        self._released_models = released if reader == judge == "auto" else None
        self.reader: ModelSpec | None = None
        self.embedder = spec(embedder, "embedding", EMBEDDER)
        self.judge = spec(judge, "judge", JUDGE)
        if reader == "auto":
            self._use(JudgeGrading(self.cross_encoder, self.embedder, self.judge))
        else:
            self._use_reader(*released)
        self.thresholds = thresholds or self.thresholds

    @classmethod
    def small(cls, **options: Any) -> Self:
        """The first release's grader with the cross-encoder alone. `LocalGrader(judge=None)` loses fewer answers."""
        return cls(reader=None, **options)

    @classmethod
    def multilingual(cls, **options: Any) -> Self:
        """The first release's grader with a multilingual cross-encoder alone."""
        return cls(MULTILINGUAL_CROSS_ENCODER, reader=None, **options)

    @property
    def models(self) -> list[ModelSpec]:
        return [spec for spec in (self.cross_encoder, self.reader, self.embedder, self.judge) if spec]

    def warmup(self) -> None:
        """Download, convert and load the models now. Raises ModelError."""
        load(*self.models, retry=True)

    def grade(self, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
        return self._grading.grade(question, nodes, replace(self.weights, scale=self.thresholds)) if nodes else []

    def as_first_released(self) -> Self:
        """The grader that the same arguments made in the first release, for which a saved calibration may be."""
        if self._released_models is None:
            return self
        twin = copy(self)
        twin._use_reader(*self._released_models)
        if self.thresholds is not self._grading.weights.scale:  # The user chose them.
            twin.thresholds = self.thresholds
        return twin

    def _use_reader(self, reader: ModelSpec | None, embedder: ModelSpec | None) -> None:
        from llama_index_crag.graders.released.grader import ReaderGrading  # Frozen, and loaded only on request.

        self.reader, self.embedder, self.judge, self._released_models = reader, embedder, None, None
        self._use(ReaderGrading(self.cross_encoder, reader, embedder))
        if self.unsure is LocalGrader.unsure:  # Neither a subclass nor the user chose it.
            self.unsure = ReaderGrading.unsure

    def _use(self, grading: _Grading) -> None:
        self._grading, self.weights, self.thresholds = grading, grading.weights, grading.weights.scale

    def _version_parts(self) -> object:
        return [model.fingerprint for model in load(*self.models)], dict(self.weights.values)

    def __repr__(self) -> str:
        name, third = ("judge", self.judge) if isinstance(self._grading, JudgeGrading) else ("reader", self.reader)
        third_source, embedder = (spec and spec.source for spec in (third, self.embedder))
        return f"LocalGrader({self.cross_encoder.source!r}, {name}={third_source!r}, embedder={embedder!r})"
