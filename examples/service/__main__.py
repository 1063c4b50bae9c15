"""`python -m examples.service`."""

import signal
import socket
import sys
from argparse import ArgumentParser
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from llama_index_crag.errors import CragError

try:
    import uvicorn
    from qdrant_client.http.exceptions import ApiException

    from .app import create_app
    from .assembly import open_agents
    from .config import read_config
    from .demo import demo_config, stock, welcome
except ModuleNotFoundError as missing:
    sys.exit(f"The service needs {missing.name}. Install it with: pip install '.[service]'")


def main() -> None:
    parser = ArgumentParser(prog="python -m examples.service", description="Corrective RAG for many tenants.")
    parser.add_argument("--config", type=Path, metavar="FILE", help="a TOML file (default: two demo tenants)")
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 takes a free one")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # So that Qdrant is closed and the demo's folder removed.
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        try:
            if args.config:
                config = read_config(args.config)
            else:
                config = demo_config(Path(stack.enter_context(TemporaryDirectory(prefix="crag-service-"))))
            family, host = (socket.AF_INET6, f"[{args.host}]") if ":" in args.host else (socket.AF_INET, args.host)
            listener = stack.enter_context(socket.create_server((args.host, args.port), family=family))
            agents = stack.enter_context(open_agents(config))
        except (OSError, OverflowError, ValueError, RuntimeError, CragError, ApiException) as error:
            sys.exit(f"The service cannot start: {error}")
        url = f"http://{host}:{listener.getsockname()[1]}"
        if not args.config:
            stock(agents)
            print(welcome(config, url))
        print(f"Listening on {url}", flush=True)
        app = create_app(agents, config.max_request_bytes)
        # An access log would hold any token that a client put in an address by mistake.
        uvicorn.Server(uvicorn.Config(app, access_log=False, log_level="warning", ws="none")).run([listener])


if __name__ == "__main__":
    main()
