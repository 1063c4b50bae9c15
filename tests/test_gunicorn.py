"""Workers that gunicorn forks after `warmup()`, as docs/guides/production.md advises."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

APP = """
import atexit, os
from llama_index_crag import CorrectivePostprocessor
from tests.support.nodes import nodes
from tests.support.parts import GOOD, QUESTION

corrector = CorrectivePostprocessor()
corrector.warmup()
corrector.correct(QUESTION, nodes(GOOD))  # So the master has started its threads, which no worker inherits.
atexit.register(lambda: os.write(1, b"clean exit\\n"))

def app(environ, start_response):
    correction = corrector.correct(QUESTION, nodes(f"{GOOD} Batch {environ['QUERY_STRING']}."))
    start_response("200 OK", [])
    return [f"{os.getpid()} {correction.verdict.value} {correction.ungraded}".encode()]
"""


@pytest.mark.slow
@pytest.mark.parametrize("workers", [["--worker-class", "sync"], ["--threads", "4"]], ids=["sync", "threads"])
def test_preloaded_workers_grade_and_exit_cleanly(tmp_path, workers):
    (tmp_path / "shop.py").write_text(APP)
    # The package itself must switch the telemetry off, whose thread would hang a worker's exit.
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    env["XDG_RUNTIME_DIR"] = str(tmp_path)  # Where gunicorn puts its control socket.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        options = ["--preload", "--workers", "2", "--bind", f"fd://{listener.fileno()}", "--pythonpath", str(tmp_path)]
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options, *workers, "shop:app"],
            env=env,
            pass_fds=[listener.fileno()],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
    try:
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda i: httpx.get(f"{url}?{i}", timeout=600, trust_env=False).text, range(8)))
    finally:
        server.terminate()
        exits, log = server.communicate(timeout=120)
    assert {reply.partition(" ")[2] for reply in replies} == {"correct False"}
    assert str(server.pid) not in {reply.split()[0] for reply in replies}
    assert server.returncode == 0 and "ERROR" not in log and "SIG" not in log.replace("SIGTERM", ""), log
    assert exits.count("clean exit") == log.count("Booting worker") + 1
