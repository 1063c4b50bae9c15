"""From a token to its agent."""

import hashlib
import hmac
from collections.abc import Sequence

from .agent import Agent
from .failures import ServiceError


class Access:
    def __init__(self, agents: Sequence[Agent]) -> None:
        self._digests = [(_digest(agent.settings.token.get_secret_value()), agent) for agent in agents]

    def agent(self, agent_id: str, token: str) -> Agent:
        """The token alone chooses the agent. The id is never looked up, so no reply tells which ids exist."""
        given = _digest(token)
        owners = [agent for digest, agent in self._digests if hmac.compare_digest(digest, given)]
        if not owners:
            raise ServiceError(401, "unauthorized", "Send your token in the header Authorization: Bearer TOKEN.")
        if owners[0].id != agent_id:
            raise ServiceError(404, "not_found", "This token has no such agent.")
        return owners[0]


def _digest(token: str) -> bytes:
    """Digests are all of one length, so comparing them tells nothing of a token's."""
    return hashlib.sha256(token.encode()).digest()
