"""Refit LocalGrader's weights and thresholds, and show how each suite fares when it is left out of the fit.

--write replaces the shipped weights. --cache keeps the models' outputs, so that another fit needs no model run.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from statistics import fmean

from near_misses import near_misses
from quality import auc
from refit_strips import fit_strips, observe_strips
from suites import arguments, balanced_accuracy, nodes_of, percent, print_table, read_suite

from llama_index_crag.graders import LocalGrader
from llama_index_crag.graders.local.fitting import fit_weights
from llama_index_crag.graders.local.scoring import TWO_STEP_FLOOR, Weights, features

LABELLED = ("clapnq", "nomiracl-en", "popqa", "pubmedqa", "selqa", "squad2")
MARKED = ("clapnq", "hotpotqa", "selqa", "squad2")
NEAR = "near-misses"
FROM_READER = ("answer", "firm_no", "second")
PULL = 2e-3
CORRECT = 0.55
MAX_DISCARDED = 3.75


def observe(folder, limit):
    suites = {name: read_suite(folder, name, limit) for name in (*LABELLED, "hotpotqa", "nq")}
    suites[NEAR] = near_misses([c for n in ("clapnq", "nomiracl-en", "selqa", "squad2", "nq") for c in suites[n]])
    del suites["nq"]
    grader = LocalGrader()

    def signals(case):
        grades = grader.grade(case["question"], nodes_of(case["passages"]))
        return {
            "answerable": case["answerable"],
            "nodes": [dict(g.signals) for g in grades if "relevance" in g.signals],
        }

    with ThreadPoolExecutor(3) as pool:
        verdicts = {name: [c for c in pool.map(signals, cases) if c["nodes"]] for name, cases in suites.items()}
        marked = {name: [case for case in suites[name] if case["answerable"]] for name in MARKED}
        strips = {name: list(filter(None, pool.map(observe_strips, cases))) for name, cases in marked.items()}
    return {"verdicts": verdicts, "strips": strips}


def importance(cases):
    """Each class of a suite counts the same."""
    yes = sum(case["answerable"] for case in cases)
    return [0.5 / (yes if case["answerable"] else len(cases) - yes) for case in cases]


def fit(suites, names):
    cases = [case for suite in suites for case in suite]
    shares = [share / len(suites) for suite in suites for share in importance(suite)]
    start = Weights({name: 0.1 * (name == "relevance") for name in names})
    return fit_weights([case["nodes"] for case in cases], [case["answerable"] for case in cases], shares, start, PULL)


def scores(weights, cases, answerable=None):
    return [max(map(weights.score, case["nodes"])) for case in cases if answerable in (None, case["answerable"])]


def thresholds(weights, suites):
    """The Incorrect threshold is the highest that discards few answerable cases."""
    yes = [scores(weights, cases, True) for name, cases in suites.items() if name != NEAR]
    steps = [step / 100 for step in range(100)]
    incorrect = max(
        t for t in steps if t <= TWO_STEP_FLOOR and fmean(percent(s < t for s in row) for row in yes) <= MAX_DISCARDED
    )
    return {"correct": CORRECT, "incorrect": incorrect}


def figures(weights, limits, cases):
    yes, no = scores(weights, cases, True), scores(weights, cases, False)
    return {
        "accuracy": balanced_accuracy(cases, [score >= limits["correct"] for score in scores(weights, cases)]),
        "auc": auc(yes, no),
        "discarded": percent(score < limits["incorrect"] for score in yes),
        "caught": percent(score < limits["incorrect"] for score in no),
    }


def fit_preset(preset, suites, names):
    def fitted(seen):
        weights = fit([cases for name, cases in seen.items() if name != "hotpotqa"], names)
        return weights, thresholds(weights, seen)

    weights, limits = fitted(suites)
    seen = {name: figures(weights, limits, cases) for name, cases in suites.items()}
    unseen = {name: figures(*fitted({n: c for n, c in suites.items() if n != name}), suites[name]) for name in suites}
    for title, rows in ((f"{preset}, fitted", seen), (f"{preset}, left out", unseen)):
        public = [row for name, row in rows.items() if name != NEAR]
        mean = {column: fmean(row[column] for row in public if row[column] is not None) for column in public[0]}
        print_table(title, rows | {"mean of public suites": mean})
    return {"weights": weights.values, **limits}


def main():
    parser = arguments(__doc__)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    if args.cache and args.cache.exists():
        observed = json.loads(args.cache.read_text(encoding="utf-8"))
    else:
        observed = observe(args.data, args.limit)
        if args.cache:
            args.cache.write_text(json.dumps(observed), encoding="utf-8")
    suites = observed["verdicts"]
    names = list(features(suites[NEAR][0]["nodes"][0]))
    unaided = {
        name: [case | {"nodes": [node | {"gist": 0.0} for node in case["nodes"]]} for case in cases]
        for name, cases in suites.items()
    }
    fitted = {
        "default": fit_preset("default", suites, names),
        "small": fit_preset("small", unaided, [name for name in names if name not in FROM_READER]),
        "strips": fit_strips(observed["strips"]),
    }
    text = json.dumps(fitted, indent=2) + "\n"
    print(text)
    if args.write:
        Path(str(files("llama_index_crag.graders.local") / "weights.json")).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
