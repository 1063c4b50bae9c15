"""How well the local answer check does on real LLMs' answers (`answers/ragtruth.jsonl`), and the fit of its model.

An answer counts as flagged if any sentence is. The model's three weights are fitted on the sentences, and its tolerance
is the lowest at which at most 10% of the supported answers are flagged. "Left out" fits both on four fifths of the
questions, and scores the other fifth, five times over.
"""

import time
from dataclasses import dataclass
from statistics import median

import numpy as np
from model_cache import add_cache_argument
from sklearn.linear_model import LogisticRegression
from suites import arguments, percent, print_table, read_suite
from tqdm import tqdm

from llama_index_crag.answer.entailment import SupportModel, read_claims
from llama_index_crag.answer.terms import find_term_faults
from llama_index_crag.encoder.loading import load_models
from llama_index_crag.encoder.spec import JUDGE, ModelSpec
from llama_index_crag.text.words import sentences_of

FOLDS = 5
MOST_WRONGLY_FLAGGED = 10
TOLERANCES = np.arange(0.2, 3, 0.02)


@dataclass
class Answer:
    group: str
    supported: bool
    marked: list
    """For each sentence, whether the annotators marked any of it."""
    faults: list
    signals: list
    seconds: float

    def flags(self, model):
        return model.flag(self.faults, self.signals)


def read_answer(case, judge):
    sentences = sentences_of(case["answer"])
    evidence = [passage["text"] for passage in case["passages"]]
    marked = []
    end = 0
    for sentence in sentences:
        start = case["answer"].index(sentence, end)
        end = start + len(sentence)
        marked.append(any(first < end and start < last for first, last in case["unsupported"]))
    started = time.perf_counter()
    faults = find_term_faults(case["question"], sentences, evidence)
    signals = read_claims(judge, case["question"], sentences, evidence)
    return Answer(case["group"], case["supported"], marked, faults, signals, time.perf_counter() - started)


def fit(answers):
    read = [(each.features[1:], y) for a in answers for each, y in zip(a.signals, a.marked, strict=True) if each]
    regression = LogisticRegression().fit(*zip(*read, strict=True))
    weights = tuple(round(float(weight), 2) for weight in (*regression.intercept_, *regression.coef_[0]))
    models = [SupportModel(weights, round(float(tolerance), 2)) for tolerance in TOLERANCES]
    supported = [answer for answer in answers if answer.supported]
    allowed = (m for m in models if percent(any(a.flags(m)) for a in supported) <= MOST_WRONGLY_FLAGGED)
    return next(allowed, models[-1])


def figures(answers, flags):
    pairs = list(zip(answers, flags, strict=True))
    return {
        "unsupported found": percent(any(row) for answer, row in pairs if not answer.supported),
        "supported flagged": percent(any(row) for answer, row in pairs if answer.supported),
        "flagged sentences that were marked": percent(
            marked for answer, row in pairs for marked, flag in zip(answer.marked, row, strict=True) if flag
        ),
    }


def main():
    parser = arguments(__doc__)
    add_cache_argument(parser)
    args = parser.parse_args()
    (judge,) = load_models(ModelSpec(JUDGE, "judge"))
    cases = read_suite(args.data / "answers", "ragtruth", args.limit)
    answers = [read_answer(case, judge) for case in tqdm(cases, disable=None)]
    fold_of = {group: place % FOLDS for place, group in enumerate(sorted({answer.group for answer in answers}))}
    without = [fit([answer for answer in answers if fold_of[answer.group] != fold]) for fold in range(FOLDS)]
    rows = {
        "rules alone": [answer.faults for answer in answers],
        "with the judge": [answer.flags(SupportModel()) for answer in answers],
        "with the judge, left out": [answer.flags(without[fold_of[answer.group]]) for answer in answers],
    }
    print_table(f"% of {len(answers)} answers", {name: figures(answers, flags) for name, flags in rows.items()})
    print(f"Median time: {median(answer.seconds for answer in answers):.2f} s. Fitted on all: {fit(answers)}")


if __name__ == "__main__":
    main()
