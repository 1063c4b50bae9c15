"""Peak memory with eight queries at once, and the time to a first verdict. Each is measured in a fresh process.

The first verdict is on ten nomiracl-en passages, with a filled model cache. Linux and macOS only.
"""

import json
import subprocess
import sys
from statistics import median

from suites import arguments, print_table, read_suite, with_long_passages

# A program of its own, so that nothing is imported before its clock starts.
_CHILD = """
import json, resource, sys, time
from concurrent.futures import ThreadPoolExecutor

cases = json.load(sys.stdin)
started = time.perf_counter()
import llama_index.core
imported = time.perf_counter()
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index_crag import CorrectivePostprocessor, Policy

corrector = CorrectivePostprocessor(policy=Policy(ungraded="raise"))

def correct(case):
    nodes = [TextNode(text=p["text"], metadata={"title": p.get("title", "")}) for p in case["passages"]]
    corrector.correct(case["question"], [NodeWithScore(node=node) for node in nodes])

with ThreadPoolExecutor(8) as pool:
    list(pool.map(correct, cases))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps({"core": imported - started, "ours": time.perf_counter() - imported, "peak": peak}))
"""


def in_a_process(cases):
    command = [sys.executable, "-c", _CHILD]
    return json.loads(
        subprocess.run(command, input=json.dumps(cases), stdout=subprocess.PIPE, text=True, check=True).stdout
    )


def main():
    parser = arguments(__doc__, limit=32)
    parser.add_argument("--starts", type=int, default=7, help="processes timed, each on another case")
    args = parser.parse_args()
    suite = read_suite(args.data, "nomiracl-en")
    in_a_process(suite[:1])  # Fills the cache.
    starts = [in_a_process([case]) for case in suite[: args.starts]]
    rows = {}
    for name, key in (("importing llama_index.core", "core"), ("from there to a first verdict", "ours")):
        times = [round(1000 * start[key]) for start in starts]
        rows[name] = {"median ms": round(median(times)), "worst ms": max(times)}
    print_table(f"{len(starts)} starts", rows)
    loads = {"ten passages": suite[: args.limit], "five long nodes": with_long_passages(suite, args.limit)}
    rows = {name: {"cases": len(c), "peak MB": round(in_a_process(c)["peak"] / 1e6)} for name, c in loads.items()}
    print_table("eight queries at once", rows)


if __name__ == "__main__":
    main()
