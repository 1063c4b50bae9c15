"""A limit on the size of requests."""

from collections import deque

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .failures import ServiceError


class SizeLimit:
    """Counts the bytes as they come, since a chunked body declares no length."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self.app, self.limit = app, limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        declared, body, more = int(Headers(scope=scope).get("content-length", 0)), bytearray(), True
        while more and max(declared, len(body)) <= self.limit:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            more = message.get("more_body", False)
        if max(declared, len(body)) > self.limit:
            error = ServiceError(413, "too_large", f"A request holds at most {self.limit} bytes. Split the document.")
            return await error.response()(scope, receive, send)
        unread: deque[Message] = deque([{"type": "http.request", "body": bytes(body)}])

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self.app(scope, replay, send)
