"""Starts the service from a configuration file, or with two demo tenants."""

import secrets
import signal
import socket
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import SecretStr

from llama_index_crag import CragError

try:
    import uvicorn
    from qdrant_client.common.client_exceptions import QdrantException
    from qdrant_client.http.exceptions import ApiException

    from .agent import Agent
    from .app import create_app
    from .assembly import open_agents
    from .config import Config, Tenant, read_config
except ModuleNotFoundError as missing:
    sys.exit(f"The service needs {missing.name}. Install it with: pip install '.[service]'")

_EXAMPLES = Path(__file__).parents[1]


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
            family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
            listener = stack.enter_context(socket.create_server((args.host, args.port), family=family))
            agents = stack.enter_context(open_agents(config))
        except (OSError, OverflowError, ValueError, RuntimeError, CragError, ApiException, QdrantException) as error:
            sys.exit(f"The service cannot start: {error}")
        host = f"[{args.host}]" if family == socket.AF_INET6 else args.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        if not args.config:
            add_samples(agents)
            print(welcome(config, url))
        print(f"Listening on {url}", flush=True)
        app = create_app(agents, config.max_request_bytes)
        # An access log would hold any token that a client put in an address by mistake.
        uvicorn.Server(uvicorn.Config(app, access_log=False, log_level="warning", ws="none")).run([listener])


def demo_config(data: Path) -> Config:
    tenants = {owner: Tenant(token=SecretStr(secrets.token_urlsafe(24))) for owner in ("meals", "suppliers")}
    return Config(tenants=tenants, data=data, log_text=True)


def add_samples(agents: Sequence[Agent]) -> None:
    """Give each tenant the sample folder of its name."""
    for agent in agents:
        for path in sorted((_EXAMPLES / agent.id).iterdir()):
            if path.suffix in (".md", ".txt"):
                agent.documents.add(path.name, path.read_text(encoding="utf-8"))


def welcome(config: Config, url: str) -> str:
    tokens = {owner: settings.token.get_secret_value() for owner, settings in config.tenants.items()}
    return "\n".join(
        [
            "A demo: answers are quoted, and nothing is kept after it stops. These tokens are shown only now.",
            *(f"  {owner.upper()}_TOKEN={token}" for owner, token in tokens.items()),
            "Paste those lines into another shell, and then:",
            f'  curl {url}/agents/meals/documents/ask -H "Authorization: Bearer $MEALS_TOKEN" \\',
            """    -H "Content-Type: application/json" -d '{"question": "How much does delivery cost?"}'""",
        ]
    )


if __name__ == "__main__":
    main()
