"""Requests to MediaWiki's Action API, and why they fail."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import httpx

from llama_index_crag.errors import SearchError
from llama_index_crag.keys import describe, redact
from llama_index_crag.sources.wire import Client, retry_after

_MAX_LAG = 5
"""Seconds by which the wiki's database replicas may trail before it asks us to come back later."""
_PASSING = ("maxlag", "ratelimited", "readonly", "internal_api_error", "cirrussearch-too-busy", "cirrussearch-backend")
_GONE = ("missingtitle", "nosuchpageid")
_PRIVATE = "The wiki refused access; a private wiki needs token= or headers=, and Wikipedia a user_agent= of your own"
_CAUSES = {401: _PRIVATE, 403: _PRIVATE, 429: "The wiki is throttling us; search less often"}


class Api:
    """One search's connection to a wiki. Every failure is a `SearchError` without the values of `secret` headers."""

    def __init__(self, url: str, user_agent: str, secret: Mapping[str, str]) -> None:
        self.url = httpx.URL(url)
        self.http = Client(headers={"User-Agent": user_agent, **secret}, timeout=None)
        # A server may echo a token without its scheme, or one cookie of several.
        parts = [part for value in secret.values() for part in value.replace(";", " ").replace("=", " ").split()]
        self._secrets = [*secret.values(), *(part for part in parts if len(part) >= 8)]

    async def get(self, action: str, **parameters: str | int) -> dict[str, Any]:
        """The reply's part for `action`. It is empty if the page has gone since it was found."""
        fixed: dict[str, str | int] = {"action": action, "format": "json", "formatversion": 2, "maxlag": _MAX_LAG}
        try:
            reply = await self.http.get(self.url.copy_merge_params(fixed | parameters))
        except httpx.HTTPError as error:
            failure = SearchError(
                f"The connection to the wiki failed: {describe(error, *self._secrets)}", transient=True
            )
        else:
            return self._read(reply, action)
        # Raised out here, so that the original error, whose request holds the token, is not attached as its context.
        raise failure

    def _read(self, reply: httpx.Response, action: str) -> dict[str, Any]:
        if (status := reply.status_code) != 200:
            other = "The wiki's server failed" if status >= 500 else "The wiki gave an unexpected reply; check api_url"
            message = f"{_CAUSES.get(status, other)} (HTTP {status})."
            raise SearchError(message, transient=status in (408, 429) or status >= 500, retry_after=retry_after(reply))
        body = None
        with suppress(ValueError, RecursionError):
            body = reply.json()
        if isinstance(body, dict) and isinstance(error := body.get("error"), dict):
            if (code := str(error.get("code"))) in _GONE:
                return {}
            cause = _PRIVATE if code == "readapidenied" else "The wiki reported an error"
            message = f"{cause} ({redact(code + ': ' + str(error.get('info')), *self._secrets)})."
            raise SearchError(message, transient=code.startswith(_PASSING), retry_after=retry_after(reply))
        if not isinstance(body, dict) or not isinstance(part := body.get(action), dict):
            raise SearchError(
                "The reply is not the JSON of a MediaWiki; api_url should end in api.php.", transient=True
            )
        return part


def objects(value: object) -> list[dict[str, Any]]:
    """The objects in what should be a list of them."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
