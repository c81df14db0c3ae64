"""Small chat templates with the habits of each family's own, in the tiny tokenizer's special tokens."""

from pagedmoe.models.hf.config import Config
from pagedmoe.models.hf.tokenizer import Tokenizer

from . import tiny

_CALLS = "{% for c in m.tool_calls %}call:{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
_LAST_USER = (
    "{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
)

# No BOS. Every turn ends with EOS, which is also the padding. The default system message has today's date, tool calls
# are not written, and there is no generation prompt after a system message alone.
GRANITE = (
    "{% set own = messages[0].role == 'system' %}"
    "<turn>system:{{ messages[0].content if own else strftime_now('%B %d') }}<eos>\n"
    "{% for m in messages[own | int:] %}<turn>{{ m.role }}:{{ m.content }}<eos>\n"
    "{% if loop.last and add_generation_prompt %}<turn>assistant:{% endif %}{% endfor %}"
)

# It lists tools and asks for calls after a marker, which is all that shows how a call is written.
GRANITE_TOOLS = "{% for tool in tools or [] %}<|tool_call|> for {{ tool.function.name }}\n{% endfor %}" + GRANITE

# Reasoning is written only after the last user message, and the last turn has a block for it even when it is empty.
QWEN3 = _LAST_USER + (
    "{% if tools %}<turn>tools\n{{ tools | tojson }}<end>\n{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index0 > last.user and (loop.last or m.reasoning_content) %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}" + _CALLS + "<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)

# No generation prompt and no token for a role. The system message joins the first user message, and roles alternate.
MIXTRAL = (
    "{% set own = messages[0].role == 'system' %}{{ bos_token }}{% for m in messages[own | int:] %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{% if m.role == 'user' %} [INST] {{ messages[0].content + '\\n\\n' if own and loop.first }}{{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)

# As Mixtral 8x22B's: the tools move to the last user message, so no earlier rendering is a prefix of a later one.
MIXTRAL_TOOLS = _LAST_USER + (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
    "{{ tools | tojson if loop.index0 == last.user }}[INST]{{ m.content }}<turn>"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)

# A turn ends with another token than EOS, and content is trimmed. The generation prompt has an empty thought that
# finished turns lack. A tool's result lies inside the model's turn, after a token that stops generation and before the
# content that came with the call; that turn is closed unless the model goes on.
GEMMA4 = (
    "{{ bos_token }}{% for m in messages if m.role != 'tool' %}"
    "{% set later = messages[messages.index(m) + 1 :] if m.tool_calls %}"
    "{% if loop.first or not loop.previtem.tool_calls %}"
    "<turn>{{ 'model' if m.role == 'assistant' else m.role }}\n{% endif %}"
    f"{_CALLS}"
    "{% if later %}<eos>{{ later[0].content }};{% endif %}{{ m.content | trim }}"
    "{% if not m.tool_calls or (later and loop.last and m.content) %}<end>\n{% elif not later %}<eos>{% endif %}"
    "{% endfor %}{% if add_generation_prompt and messages[-1].role != 'tool' %}<turn>model\n<turn>thought{% endif %}"
)


def tokenizer_with(folder, template=tiny.CHAT_TEMPLATE, adds_bos=True):
    tiny.write_tokenizer(folder, template, adds_bos)
    return Tokenizer.read(folder, Config({}, "config.json"))
