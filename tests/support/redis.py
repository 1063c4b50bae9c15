"""A Redis server of the test's own."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

PASSWORD = "correct-horse-battery"


@contextmanager
def redis_server(folder):
    """Yields its `url`, with the password, and its `process`."""
    binary = shutil.which("redis-server")
    if binary is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("redis-server is not installed")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", PASSWORD]
    log = folder / "redis.log"
    log.touch()
    process = subprocess.Popen([binary, *options, "--logfile", str(log)], cwd=folder)
    try:
        ends = time.monotonic() + 20
        while "ready to accept connections" not in log.read_text().lower():
            if process.poll() is not None or time.monotonic() > ends:
                pytest.fail(f"redis-server did not start: {log.read_text()}")
            time.sleep(0.01)
        yield SimpleNamespace(url=f"redis://:{PASSWORD}@127.0.0.1:{port}/0", process=process)
    finally:
        process.kill()
        process.wait()
