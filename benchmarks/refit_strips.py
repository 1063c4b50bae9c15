"""The part of refit.py that fits the weights of strips, on suites whose evidence is marked."""

from statistics import fmean

import numpy as np
from suites import print_table

from llama_index_crag import Refiner, Verdict
from llama_index_crag.encoder.model import load
from llama_index_crag.graders import LocalGrader
from llama_index_crag.graders.local.clues import Asked
from llama_index_crag.graders.local.reading import read
from llama_index_crag.graders.local.worth import keep_for, strip_features, strip_scores
from llama_index_crag.strips import Passage, recompose

MAX_SIZE = 39.3
RIDGE = 2e-3


def observe_strips(case):
    if not any(passage.get("evidence") for passage in case["passages"]):
        return None
    grader, asked = LocalGrader(), Asked.of(case["question"])
    passages = [Passage(passage["text"], passage.get("title", "")) for passage in case["passages"]]
    cross_encoder, reader = load(grader.cross_encoder, grader.reader)
    reading = read(case["question"], passages, [0] * len(passages), cross_encoder, None if asked.closed else reader)
    rivals = {i for i, p in enumerate(passages) if asked.clues(f"{p.title}\n{p.text}", {})["conflict"]}
    strips = [
        {"passage": window.owner, "index": i, "span": window.passage.strips[i], "features": row}
        for (window, i), row in strip_features(asked, reading, rivals).items()
    ]
    return {"question": case["question"], "passages": case["passages"], "strips": strips}


def overlap(spans, start, end):
    return sum(max(0, min(end, b) - max(start, a)) for a, b in spans)


def fit(suites):
    """A softmax over each case's strips, fitted by Newton's method to where the marked evidence lies."""
    names, data = list(suites[0][0]["strips"][0]["features"]), []
    for cases in suites:
        for case in cases:
            marked = [case["passages"][strip["passage"]].get("evidence", ()) for strip in case["strips"]]
            held = [
                sum(overlap([strip["span"]], a, b) / (b - a) for a, b in spans)
                for strip, spans in zip(case["strips"], marked, strict=True)
            ]
            rows = np.array([[strip["features"][name] for name in names] for strip in case["strips"]])
            if sum(held):
                data.append((rows, np.array(held) / sum(held), 1 / len(cases) / len(suites)))
    weights = np.zeros(len(names))
    for _ in range(30):
        slope, curve = RIDGE * weights, RIDGE * np.eye(len(names))
        for rows, wanted, share in data:
            chance = np.exp(rows @ weights)
            chance /= chance.sum()
            centred = rows - chance @ rows
            slope = slope + share * (chance - wanted) @ rows
            curve = curve + share * (centred.T * chance) @ centred
        weights = weights - 0.5 * np.linalg.solve(curve, slope)
    return {name: round(float(weight), 3) for name, weight in zip(names, weights, strict=True)}


def figures(cases, weights, keep):
    reached, passed, available = [], 0, 0
    for case in cases:
        strips, texts = case["strips"], [passage["text"] for passage in case["passages"]]
        lengths = [strip["span"][1] - strip["span"][0] for strip in strips]
        rows = [[0.0] * len(Passage(text).strips) for text in texts]
        scores = strip_scores(
            [strip["features"] for strip in strips], lengths, weights, keep_for(Asked.of(case["question"]), keep)
        )
        for strip, score in zip(strips, scores, strict=True):
            rows[strip["passage"]][strip["index"]] = score
        passages = [
            Passage(t, "", max(row), Verdict.AMBIGUOUS, strip_scores=row) for t, row in zip(texts, rows, strict=True)
        ]
        kept = Refiner().choose(passages, list)
        marked = [
            (k.spans, a, b) for k, p in zip(kept, case["passages"], strict=True) for a, b in p.get("evidence", ())
        ]
        reached.append(fmean(2 * overlap(spans, a, b) >= b - a for spans, a, b in marked))
        passed += sum(len(recompose(text, k.spans)) for text, k in zip(texts, kept, strict=True) if k.spans)
        available += sum(map(len, texts))
    return {"evidence": 100 * fmean(reached), "size": 100 * passed / available}


def fit_strips(suites):
    weights = fit(list(suites.values()))
    keep = next(
        step / 200
        for step in range(20, 200)
        if fmean(figures(cases, weights, step / 200)["size"] for cases in suites.values()) <= MAX_SIZE
    )
    rows = {}
    for name, cases in suites.items():
        unseen = figures(cases, fit([other for n, other in suites.items() if n != name]), keep)
        rows[name] = figures(cases, weights, keep) | {f"{column}, left out": value for column, value in unseen.items()}
    print_table("strips", rows | {"mean": {c: fmean(row[c] for row in rows.values()) for c in rows[name]}})
    return {"weights": weights, "keep": keep}
