"""Many corrections at once through TavilySource and a loopback server at which every third search fails.

Each question is new, so the cache never answers. A failing search fails at every attempt. Exits with 1 on an exception,
evidence from another query, a search that ends otherwise than the server's reply says, a leaked thread or socket, or
memory that grows after the warm-up, which is the first half. Needs Linux, for /proc.
"""

import argparse
import asyncio
import gc
import json
import logging
import multiprocessing
import os
import re
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from instant import InstantGrader, node_of

from llama_index_crag import CorrectivePostprocessor
from llama_index_crag.sources import Guard, TavilySource

MAX_GROWTH_MB = 5
_FAULTS = (500, 429, "drop", "garbage", 503, 400)


def fails(number):
    return number % 3 == 0


def parcels(text):
    return {int(number) for number in re.findall(r"P(\d+)", text)}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        [number] = parcels(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["query"])
        status = _FAULTS[number // 3 % len(_FAULTS)] if fails(number) else 200
        if status == "drop":
            self.close_connection = True
            return
        page = {"title": "Tracking", "url": f"https://example.org/{number}", "content": f"Parcel P{number} is in Oslo."}
        reply = {"results": [page]} if status == 200 else {"detail": {"error": "refused"}}
        body = b"<html>" if status == "garbage" else json.dumps(reply).encode()
        self.send_response(200 if status == "garbage" else status)
        for name, value in (("Content-Type", "application/json"), ("Content-Length", len(body)), ("Retry-After", 0)):
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


def case(number):
    """Half of the retrievals are Ambiguous and half Incorrect, so that each one searches."""
    local = node_of(f"Parcel P{number} is on its way.", score=0.5 if number % 2 else 0.0)
    return f"Where is parcel P{number}?", [local]


def judge(number, correction):
    if isinstance(correction, Exception):
        return f"raised {correction!r}"
    texts = [node.node.get_content() for node in correction.nodes]
    if parcels(" ".join([correction.question, *texts, *(hop.query for hop in correction.hops)])) != {number}:
        return "mixed up"
    if len(correction.hops) != 1 or not correction.hops[0].attempts:
        return "not searched"
    outcome, found = correction.hops[0].outcome.value, any("Oslo" in text for text in texts)
    return outcome if (outcome, found) == (("failed", False) if fails(number) else ("found", True)) else "wrong outcome"


def in_threads(corrector, numbers, at_once):
    def one(number):
        try:
            return judge(number, corrector.correct(*case(number)))
        except Exception as error:
            return judge(number, error)

    with ThreadPoolExecutor(at_once) as pool:
        return Counter(pool.map(one, numbers))


def in_tasks(corrector, numbers, at_once):
    outcomes, waiting = Counter(), iter(numbers)

    async def work():
        for number in waiting:
            try:
                correction = await corrector.acorrect(*case(number))
            except Exception as error:
                correction = error
            outcomes[judge(number, correction)] += 1

    async def everyone():
        await asyncio.gather(*(work() for _ in range(at_once)))

    asyncio.run(everyone())
    return outcomes


def held():
    """Threads, sockets and resident megabytes. Sockets are counted before the collector can close any."""
    time.sleep(0.5)
    sockets = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            sockets += str(descriptor.readlink()).startswith("socket:")
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return threading.active_count(), sockets, pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure(url, run, queries, at_once):
    # With a third failing, five failures in a row soon come by chance, and an open breaker would end the load.
    # The cache is small enough to fill during the warm-up.
    guard = Guard(breaker_threshold=queries, cache_size=max(1, queries // 8))
    corrector = CorrectivePostprocessor(InstantGrader(), TavilySource("tvly-unused", base_url=url, guard=guard))
    before, start = held(), time.perf_counter()
    outcomes = run(corrector, range(queries // 2), at_once)
    warm = held()
    outcomes += run(corrector, range(queries // 2, queries), at_once)
    after = held()
    print(f"{queries} queries, {at_once} at a time, {time.perf_counter() - start:.1f} s: {dict(outcomes)}")
    for name, *counts in zip(("threads", "sockets", "memory, MB"), before, warm, after, strict=True):
        print("{:10}  before {:6.4g}  warm {:6.4g}  after {:6.4g}".format(name, *counts))
    faults = [
        f"{count} queries: {outcome}" for outcome, count in outcomes.items() if outcome not in ("found", "failed")
    ]
    faults += [f"A {name} leaked." for at, name in enumerate(("thread", "socket")) if after[at] > before[at]]
    return faults + ["Memory grew after the warm-up."] * (after[2] - warm[2] > MAX_GROWTH_MB)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["sync", "async"])
    parser.add_argument("--queries", type=int, default=2000)
    parser.add_argument("--at-once", type=int, default=50)
    options = parser.parse_args()
    logging.getLogger("llama_index_crag").setLevel(logging.ERROR)
    with Server(("127.0.0.1", 0), Handler) as server:
        # In a process of its own, so that its threads, sockets and memory are not counted.
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
    try:
        run = in_threads if options.mode == "sync" else in_tasks
        faults = measure(f"http://127.0.0.1:{server.server_port}", run, options.queries, options.at_once)
    finally:
        process.terminate()
    return "\n".join(faults) or 0


if __name__ == "__main__":
    sys.exit(main())
