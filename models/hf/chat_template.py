"""Chat templates, rendered in a sandbox as transformers renders them."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.utils
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...common.errors import UserError

type Message = Mapping[str, Any]


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` only marks text, so its body is rendered as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A shortcut for a template's own flags, which the sandbox allows too, but only after a dozen slow checks.

        Gemma 4's template reads one for every pair of messages.
        """
        if type(obj) is jinja2.utils.Namespace and attribute[0] != "_":
            value = getattr(obj, attribute, None)
            if type(value) is bool:
                return value
        return super().getattr(obj, attribute)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` has the template named `default`, and may have one named `tool_use`."""
        self.sources = sources
        self._special_tokens = special_tokens
        self._words = frozenset(re.findall(r"\w+", " ".join(sources.values())))
        self._quoted = frozenset(re.findall(r"""(?<=['"])\w+(?=['"])""", " ".join(sources.values())))
        self._environment = _Sandbox(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
            loader=jinja2.DictLoader(sources),
        )
        self._environment.filters["tojson"] = _to_json
        self._globals = {
            **special_tokens,
            "raise_exception": _raise_exception,
            "strftime_now": lambda form: datetime.datetime.now().strftime(form),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """Jinja's environment cannot be pickled, so another process builds its own."""
        return ChatTemplate, (self.sources, self._special_tokens)

    def mentions(self, name: str) -> bool:
        """A variable or a message's key that it never mentions cannot reach the text."""
        return name in self._words

    def quotes(self, word: str) -> bool:
        """As it does each role that it knows."""
        return word in self._quoted

    def render(
        self, messages: Sequence[Message], *, add_generation_prompt: bool, variables: Mapping[str, Any] | None = None
    ) -> str:
        """`variables` are the template's others, such as `tools` or `enable_thinking`."""
        context = {**self._globals, "tools": None, "documents": None, **(variables or {})}
        name = "tool_use" if context["tools"] and "tool_use" in self.sources else "default"
        context.update(messages=messages, add_generation_prompt=add_generation_prompt)
        try:
            return self._environment.get_template(name).render(context)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise UserError(f"The model's chat template refused the messages: {error}") from error

    def attempt(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        """To learn what the template takes: the text of finished turns, which is empty if it refuses them."""
        try:
            return self.render(messages, add_generation_prompt=False, variables=variables)
        except UserError:
            return ""
