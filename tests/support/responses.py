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


def take_turn(mode, streaming, chat, message):
    """A chat engine's response and its whole text."""

    async def awaited():
        response = await (chat.astream_chat if streaming else chat.achat)(message)
        return response, "".join([t async for t in response.async_response_gen()]) if streaming else str(response)

    if mode == "async":
        return asyncio.run(awaited())
    response = (chat.stream_chat if streaming else chat.chat)(message)
    return response, "".join(response.response_gen) if streaming else str(response)
