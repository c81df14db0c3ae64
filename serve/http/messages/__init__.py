"""Anthropic's Messages API, as a translation onto the chat endpoint."""

__all__: list[str] = []
