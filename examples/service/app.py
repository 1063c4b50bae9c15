"""The routes."""

from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.exceptions import HTTPException

from .access import Access
from .agent import Agent
from .events import event_stream
from .failures import ServiceError
from .schemas import Added, Answer, NewDocument, Question
from .size_limit import SizeLimit

Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


def create_app(agents: Sequence[Agent], max_request_bytes: int) -> FastAPI:
    app, access = FastAPI(title="Corrective RAG"), Access(agents)
    app.add_middleware(SizeLimit, limit=max_request_bytes)
    for kind in (ServiceError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)

    async def owner(agent_id: str, bearer: Bearer) -> Agent:
        return access.agent(agent_id, bearer.credentials if bearer else "")

    @app.post("/agents/{agent_id}/documents", status_code=201)
    def add(agent: Annotated[Agent, Depends(owner)], document: NewDocument) -> Added:
        document_id, chunks = agent.documents.add(document.file_name, document.text.removeprefix("\ufeff"))
        return Added(document_id=document_id, chunks=chunks)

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


async def _explain(request: Request, error: Exception) -> Response:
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
