"""The package's own time for one correction, and how time and memory grow with the text. Run it on a quiet machine.

overhead  five nodes of 1,000 characters, an instant grader, and an instant source with five results of 500
instant   that grader, with ten times the nodes and with nodes ten times as long
local     the same with LocalGrader

Times are medians. Memory is the peak that Python allocates, without ONNX Runtime's. Exits with 1 past a bound.
"""

import argparse
import asyncio
import itertools
import sys
import time
import tracemalloc
from statistics import median

from instant import QUESTION, InstantGrader, InstantSource, retrieval

from llama_index_crag import CorrectivePostprocessor, Verdict
from llama_index_crag.graders import LocalGrader

PARTS = ["overhead", "instant", "local"]
NODES, CHARACTERS = 5, 1000
MAX_OVERHEAD_MS = 5
MAX_RATIO = 12  # Ten times the text, and a fifth for noise.
_SEEDS = itertools.count()


async def overhead(rounds):
    source = InstantSource()
    corrector = CorrectivePostprocessor(InstantGrader(), source)
    for mode, (verdict, score) in itertools.product(
        ("sync", "async"), ((Verdict.CORRECT, 0.95), (Verdict.AMBIGUOUS, 0.5))
    ):
        times = []
        for _ in range(rounds + 5):
            nodes = retrieval(NODES, CHARACTERS, next(_SEEDS), score)
            source.results = retrieval(5, 500, next(_SEEDS), 0.95)
            start = time.perf_counter()
            done = corrector.correct(QUESTION, nodes) if mode == "sync" else await corrector.acorrect(QUESTION, nodes)
            times.append(1000 * (time.perf_counter() - start))
            if done.verdict != verdict or not done.nodes or bool(done.hops) != (verdict == Verdict.AMBIGUOUS):
                sys.exit(f"Not the {verdict.value} case that was to be timed:\n{done.explain()}")
        print(f"overhead  {mode:5}  {verdict.value:9}  {median(times[5:]):6.2f} ms")
        if median(times[5:]) > MAX_OVERHEAD_MS:
            yield f"The overhead ({mode}, {verdict.value}) is over {MAX_OVERHEAD_MS} ms."


def cost(corrector, count, characters, rounds):
    """Median milliseconds, and peak kilobytes from a run of its own, since tracing is slow."""
    times = []
    for traced in [False] * rounds + [True]:
        nodes = retrieval(count, characters, next(_SEEDS), 0.95)
        if traced:
            tracemalloc.start()
        start = time.perf_counter()
        correction = corrector.correct(QUESTION, nodes)
        times.append(1000 * (time.perf_counter() - start))
        if correction.ungraded or correction.warnings or not correction.nodes:
            sys.exit(f"The nodes were not graded and refined in full:\n{correction.explain()}")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return median(times[:-1]), peak / 1000


def growth(name, grader, rounds):
    corrector = CorrectivePostprocessor(grader)
    cost(corrector, NODES, CHARACTERS, 1)
    usual = cost(corrector, NODES, CHARACTERS, 3 * rounds)
    print(f"{name:8}  usual      {usual[0]:8.1f} ms         {usual[1]:7.0f} kB")
    for label, shape in (("10x nodes", (10 * NODES, CHARACTERS)), ("10x size", (NODES, 10 * CHARACTERS))):
        took, peak = cost(corrector, *shape, rounds)
        ratios = took / usual[0], peak / usual[1]
        print(f"{name:8}  {label:9}  {took:8.1f} ms {ratios[0]:5.1f}x  {peak:7.0f} kB {ratios[1]:5.1f}x")
        if max(ratios) > MAX_RATIO:
            yield f"Time or memory grows faster than the text ({name}, {label})."


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--quick", action="store_true", help="few rounds, to see that it runs")
    options, faults = parser.parse_args(), []
    if "overhead" in options.parts:
        faults += [fault async for fault in overhead(20 if options.quick else 300)]
    if "instant" in options.parts:
        faults += growth("instant", InstantGrader(), 3 if options.quick else 30)
    if "local" in options.parts:
        faults += growth("local", LocalGrader(), 1 if options.quick else 3)
    return "\n".join(faults) or 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
