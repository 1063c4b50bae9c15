"""The routes, and what stands around them: tokens, a limit on size, server-sent events and one shape for errors."""

import hashlib
import hmac
import json
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Annotated, Any
from uuid import UUID

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .agent import Agent, Pieces
from .failures import ServiceError
from .schemas import Added, Answer, NewDocument, Question

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def create_app(agents: Sequence[Agent], max_request_bytes: int) -> FastAPI:
    app = FastAPI(title="Corrective RAG")
    access = Access(agents)
    app.add_middleware(SizeLimit, limit=max_request_bytes)
    for kind in (ServiceError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    async def owner(agent_id: str, bearer: Bearer) -> Agent:
        return access.agent(agent_id, bearer.credentials if bearer else "")

    @app.post("/agents/{agent_id}/documents", status_code=201)
    def add(agent: Annotated[Agent, Depends(owner)], document: NewDocument) -> Added:
        document_id, chunks = agent.documents.add(document.file_name, document.text.removeprefix("\ufeff"))
        return Added(document_id=document_id, chunks=chunks)

    @app.delete("/agents/{agent_id}/documents/{document_id:uuid}", status_code=204)
    def delete(agent: Annotated[Agent, Depends(owner)], document_id: UUID) -> None:
        agent.documents.delete(str(document_id))

    @app.post("/agents/{agent_id}/documents/ask", response_model=Answer)
    async def ask(agent: Annotated[Agent, Depends(owner)], asked: Question) -> Any:
        [answer] = [part async for part in agent.ask(asked, streaming=False)]
        return answer

    @app.post("/agents/{agent_id}/documents/ask/stream")
    async def stream(agent: Annotated[Agent, Depends(owner)], asked: Question) -> Response:
        return await event_stream(agent.ask(asked, streaming=True))

    @app.get("/agents/{agent_id}/decisions")
    def decisions(
        agent: Annotated[Agent, Depends(owner)], limit: Annotated[int, Query(ge=1, le=1000)] = 50
    ) -> list[dict[str, Any]]:
        return agent.decisions(limit)

    return app


async def _error_response(request: Request, error: Exception) -> Response:
    """One shape for every error. FastAPI's own would echo the request."""
    if isinstance(error, ServiceError):
        return error.response()
    if isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, fault['loc']))[:80]!a}: {fault['msg']}" for fault in error.errors()[:5])
        return ServiceError(422, "bad_request", "; ".join(faults)).response()
    if isinstance(error, HTTPException):
        code = "not_found" if error.status_code == 404 else "bad_request"
        return ServiceError(error.status_code, code, error.detail).response()
    return ServiceError(500, "internal", "The service failed. Its log has the cause.").response()


class Access:
    """Finds the agent that a token belongs to."""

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


async def event_stream(parts: Pieces) -> StreamingResponse:
    """Waits for the first part, so that a failure before it still gets its HTTP status."""
    first = await anext(parts)

    async def events() -> AsyncIterator[str]:
        async with aclosing(parts):
            yield _part_event(first)
            try:
                async for part in parts:
                    yield _part_event(part)
            except ServiceError as error:
                yield _event("error", error.body)

    return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})


def _part_event(part: str | Answer) -> str:
    return _event("token", {"text": part}) if isinstance(part, str) else _event("done", part.model_dump())


def _event(name: str, data: object) -> str:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


class SizeLimit:
    """Refuses a large request. It counts the bytes as they come, since a chunked body declares no length."""

    def __init__(self, app: ASGIApp, limit: int) -> None:
        self.app, self.limit = app, limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        declared = int(Headers(scope=scope).get("content-length", 0))
        body = bytearray()
        more = True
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
