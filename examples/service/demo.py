"""Two tenants to try the service with."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from pydantic import SecretStr

from .agent import Agent
from .config import Config, Tenant

_EXAMPLES = Path(__file__).parents[1]


def demo_config(data: Path) -> Config:
    tenants = {owner: Tenant(token=SecretStr(secrets.token_urlsafe(24))) for owner in ("meals", "suppliers")}
    return Config(tenants=tenants, data=data, log_text=True)


def stock(agents: Sequence[Agent]) -> None:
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
