"""The formats that have names. Every other is read from a chat template, or written by the user."""

from maskdecode.errors import MaskdecodeError
from maskdecode.formats.record import Format, Markers, XmlArguments
from maskdecode.formats.spelling import ID_CHARACTER

HERMES = Format(
    "hermes",
    opening="<tool_call>",
    lead="\n",
    head='{"name": "',
    middle='", "arguments": ',
    tail="}\n</tool_call>",
    separator="\n<tool_call>\n",
    tags=("<tool_call>", "</tool_call>"),
)

QWEN_XML = Format(
    "qwen-xml",
    opening="<tool_call>",
    lead="\n",
    head="<function=",
    middle=">\n",
    tail="\n</tool_call>",
    separator="\n<tool_call>\n",
    tags=("<tool_call>", "</tool_call>"),
    xml=XmlArguments(
        key_open="<parameter=", key_close=">\n", value_close="\n</parameter>\n", end="</function>"
    ),
)

MISTRAL = Format(
    "mistral",
    opening="[TOOL_CALLS]",
    lead="[",
    head='{"name": "',
    middle='", "arguments": ',
    tail=f', "id": "{ID_CHARACTER * 9}"}}',
    separator=", ",
    closing="]",
    tags=("[TOOL_CALLS]",),
)

MISTRAL_V13 = Format(
    "mistral-v13",
    opening="[TOOL_CALLS]",
    lead="",
    head="",
    middle="[ARGS]",
    tail="",
    separator="[TOOL_CALLS]",
    tags=("[TOOL_CALLS]", "[ARGS]"),
)

LLAMA3 = Format(
    "llama3",
    opening='{"name":',
    lead=' "',
    head="",
    middle='", "parameters": ',
    tail="}",
    separator=None,
    prose_first=False,
    other_openings=(
        '{"type": "function", "name": "',
        '<|python_tag|>{"name": "',
        '<|python_tag|>{"type": "function", "name": "',
    ),
    ends=("<|eom_id|>", "<|eom|>", "<|eot|>"),
)

_NEXT_MESSAGE = "<|end|><|start|>assistant"

# The template names the recipient before the channel, and the models do so behind it as well.
HARMONY = Format(
    "harmony",
    opening="to=functions.",
    lead="",
    head="",
    middle="<|channel|>commentary json<|message|>",
    tail="",
    separator=None,
    margin=" ",
    other_openings=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions."),
    other_middles=(
        "<|channel|>commentary <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
        " <|constrain|>json<|message|>",
        "<|message|>",
    ),
    thinking=Markers("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    text=Markers("<|channel|>final<|message|>", ""),
    preamble=Markers("<|channel|>commentary<|message|>", _NEXT_MESSAGE),
    ends=("<|call|>", "<|return|>"),
    headers=("<|start|>assistant",),
)

FORMATS = {format.name: format for format in (HERMES, QWEN_XML, MISTRAL, MISTRAL_V13, LLAMA3, HARMONY)}


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        names = ", ".join(map(repr, FORMATS))
        raise MaskdecodeError(f"Unknown format {name!r}: pass 'auto', a Format, or one of {names}.")
    return FORMATS[name]
