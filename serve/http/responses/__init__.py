"""OpenAI's Responses API, as a translation onto the chat endpoint."""

__all__: list[str] = []
