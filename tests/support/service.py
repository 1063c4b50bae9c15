"""The example service, started as a user starts it."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx


@dataclass(frozen=True)
class Service:
    http: httpx.Client
    output: Path
    tokens: dict

    def send(self, owner, route, method="POST", **options):
        headers = {"Authorization": f"Bearer {self.tokens[owner]}", "Content-Type": "application/json"}
        return self.http.request(method, f"/agents/{owner}/{route}", headers=headers, **options)

    def add(self, owner, file_name, text):
        return self.send(owner, "documents", json={"file_name": file_name, "text": text}).raise_for_status().json()

    def ask(self, owner, question, stream=False, **fields):
        return self.send(owner, "documents/ask" + "/stream" * stream, json={"question": question, **fields})

    def answer(self, owner, question, stream=False, **fields):
        reply = self.ask(owner, question, stream, **fields).raise_for_status()
        if not stream:
            return reply.json()
        *pieces, (name, answer) = events(reply)
        assert name == "done" and "".join(data["text"] for _, data in pieces) == answer["answer"]
        return answer

    def decisions(self, owner, limit=1000):
        return self.send(owner, "decisions", "GET", params={"limit": limit}).raise_for_status().json()


def events(reply):
    return [(name, json.loads(data)) for name, data in re.findall(r"event: (\w+)\ndata: (.*)\n\n", reply.text)]


@contextmanager
def running(folder, *arguments, tokens=None):
    output = folder / "output.txt"
    command = [sys.executable, "-m", "examples.service", "--port", "0", *arguments]
    with output.open("w") as file:
        environment = os.environ | {"TMPDIR": str(folder)}
        process = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, stdout=file, stderr=file)
    try:
        end = time.monotonic() + 300
        while not (ready := re.search(r"Listening on (\S+)\n", output.read_text())):
            assert process.poll() is None and time.monotonic() < end, output.read_text()
            time.sleep(0.05)
        shown = {owner.lower(): token for owner, token in re.findall(r"(\w+)_TOKEN=(\S+)", output.read_text())}
        with httpx.Client(base_url=ready[1], timeout=120, trust_env=False) as http:
            yield Service(http, output, tokens or shown)
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()
