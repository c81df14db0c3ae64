"""From tokens to text and back: streaming, thinking, tool calls and grammars."""

__all__: list[str] = []
