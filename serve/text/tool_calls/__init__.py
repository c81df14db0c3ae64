"""How each family writes a tool call. A format is one `ToolFormat`, and one line of `TOOL_FORMATS`."""

from ....models.hf.deepseek import CALLS
from ..vocabulary import Vocabulary
from .base import Call, EnforcedSchemas, Schemas, ToolFormat, joined
from .deepseek import DeepSeekFormat
from .gemma import GemmaFormat
from .glm import GlmFormat
from .json_calls import JsonFormat, JsonListFormat, LlamaFormat
from .qwen_xml import QwenXmlFormat

__all__ = ["TOOL_FORMATS", "Call", "EnforcedSchemas", "Schemas", "ToolFormat", "find_tool_format", "joined"]

# The first to recognise a template has it, so a format that shares its opener comes before the plainer one.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "deepseek3": DeepSeekFormat(fenced=True),
    "deepseek3.1": DeepSeekFormat(fenced=False),
    "gemma4": GemmaFormat(),
    "granite": JsonListFormat(openers=("<|tool_call|>", "<tool_call>")),
    "mistral": JsonListFormat(openers=("[TOOL_CALLS]",), padding=" "),
    "qwen_xml": QwenXmlFormat(),
    "glm4.5": GlmFormat(gap="\n"),
    "glm4.7": GlmFormat(gap=""),
    "hermes": JsonFormat(openers=("<tool_call>",), closer="</tool_call>", padding="\n"),
    "llama3": LlamaFormat(),
}


def find_tool_format(vocabulary: Vocabulary) -> ToolFormat | None:
    """The one that the chat template writes, or else whose tokens the tokenizer has. None if it takes no tools."""
    template = vocabulary.tokenizer.template
    source = "".join(template.sources.values()) if template else ""
    found = (form for known in (source, vocabulary.added) for form in TOOL_FORMATS.values() if form.recognises(known))
    return next(found, None) if "tools" in source or CALLS in source else None
