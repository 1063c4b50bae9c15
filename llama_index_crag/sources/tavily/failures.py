"""Saying why a Tavily search failed."""

import httpx

from llama_index_crag.errors import SearchError
from llama_index_crag.keys import describe, redact
from llama_index_crag.sources.wire import retry_after

_CAUSES = {
    400: "Tavily rejected the request",
    401: "Tavily rejected the API key; check TAVILY_API_KEY",
    403: "Tavily forbade the request; check the key's permissions",
    422: "Tavily rejected the request",
    429: "Tavily is throttling this key; search less often",
    432: "The Tavily plan's quota is used up; raise it, or wait for it to renew",
    433: "The Tavily pay-as-you-go limit is reached; raise it",
}


def failure_from(error: Exception, reply: httpx.Response | None, key: str) -> SearchError:
    """Name the cause and the remedy, without the key. `reply` is None if none came."""
    from tavily import errors

    if isinstance(error, SearchError):
        return error
    if reply is None or isinstance(error, httpx.TransportError):
        transient = isinstance(error, httpx.TransportError | errors.TimeoutError)
        return SearchError(f"The connection to Tavily failed: {describe(error, key)}", transient=transient)
    status = reply.status_code
    if status == 200:
        return SearchError("Tavily's reply is not the JSON object of a search; check base_url.", transient=True)
    cause = _CAUSES.get(status, "Tavily's server failed" if status >= 500 else "Tavily gave an unexpected reply")
    detail = redact(str(error), key) if type(error).__module__ == errors.__name__ else ""
    return SearchError(
        f"{cause} (HTTP {status}{': ' + detail if detail else ''}).",
        transient=status in (408, 429) or status >= 500,
        retry_after=retry_after(reply),
    )
