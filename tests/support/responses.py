import asyncio

from llama_index.core.base.response.schema import AsyncStreamingResponse


def ask(mode, engine, question):
    """A response and its whole text. An async stream must be read on the loop that made it."""

    async def awaited():
        response = await engine.aquery(question)
        return response, str(
            await response.get_response() if isinstance(response, AsyncStreamingResponse) else response
        )

    if mode == "async":
        return asyncio.run(awaited())
    response = engine.query(question)
    return response, str(response)
