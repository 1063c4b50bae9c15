"""An OpenAI-compatible server on this machine that waits a fixed time, then says that the first passage answers."""

import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def _reply(request):
    if "response_format" in request:
        return {"documents": [{"document_number": 1, "relevance": 10}]}
    ids = re.findall(r'<passage id="(P\d+)">', "\n".join(message["content"] for message in request["messages"]))
    return {"grades": [{"id": i, "score": int(i == "P1"), "keep": [1] if i == "P1" else []} for i in ids]}


@contextmanager
def loopback_llm(delay):
    """Gives LlamaIndex's real OpenAI client, and the list that its requests are appended to."""
    from llama_index.llms.openai import OpenAI

    requests = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(request)
            time.sleep(delay)
            message = {"role": "assistant", "content": json.dumps(_reply(request))}
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            body = json.dumps({"id": "1", "model": request["model"], "choices": [choice]}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield OpenAI(model="gpt-4o-mini", api_key="unused", api_base=url, max_retries=0), requests
        finally:
            server.shutdown()
