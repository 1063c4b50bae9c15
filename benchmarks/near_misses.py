"""A constructed suite of near misses: answerable questions, each beside a twin with one number or name changed.

Real corpora are full of passages about the right subject but the wrong year, edition or product, and the public suites
have few. A twin is assumed to be unanswerable; nobody checked each one.
"""

import random
import re

NUMBER = re.compile(r"\b\d{1,4}\b")
NAME = re.compile(r"(?<= )[A-Z][a-z]{3,}\b")


def near_misses(cases, pairs=100):
    """Up to `pairs` pairs of each kind."""
    chance = random.Random(0)
    cases = [case for case in cases if case["answerable"]]
    chance.shuffle(cases)
    names = [name for case in cases for name in NAME.findall(case["question"])]
    changes = {
        NUMBER: lambda old: str(abs(int(old) + chance.choice([-3, -2, -1, 1, 2, 3]))),
        NAME: lambda old: chance.choice(names),
    }
    suite = []
    for pattern, change in changes.items():
        twins = ((case, _twin(case, pattern, change)) for case in cases)
        suite += [each for pair in [pair for pair in twins if pair[1]][:pairs] for each in pair]
    return suite


def _twin(case, pattern, change):
    text = " ".join(f"{passage.get('title', '')} {passage['text']}" for passage in case["passages"])
    words, question = set(re.findall(r"\w+", text)), case["question"]
    for old in pattern.finditer(question):
        if old[0] in words and (new := change(old[0])) not in words:
            return case | {"question": question[: old.start()] + new + question[old.end() :], "answerable": False}
    return None
