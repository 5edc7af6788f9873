"""The oracle's own account of each format. See `oracle.py`.

`~` is up to 16 spaces and newlines, `·` an optional space, `#` a letter or a digit, and `…` a word.
"""

from typing import NamedTuple

from support.oracle_values import JSON, Syntax


class OracleFormat(NamedTuple):
    """Calls are `OPENING NAME middle ARGUMENTS tail (between NAME middle ARGUMENTS tail)* closing`."""

    openings: tuple[tuple[str, str], ...]  # what ends any text, and the rest. `^`: only where the text starts
    middle: str
    tail: str
    between: str | None
    closing: str = "~"
    tags: tuple[str, ...] = ()  # the control tokens that it reads. Text cannot hold them
    never: tuple[str, ...] = ()  # what else text cannot hold, or with `^` start with
    syntax: Syntax = JSON


QWEN_ELEMENTS = Syntax(
    key=(b"<parameter=", b">\n", b">\n"),
    string=(b"", b"\n</parameter>"),
    never=(b"\n<parameter=",),
    end=b"</function>",
    element=b"</parameter>",
    misplaced=tuple(
        b"</parameter>" + s + tag for s in (b"", b" ", b"\n", b"\n\n") for tag in (b"<p", b"</f")
    ),
    inner=JSON,
)
GLM_ELEMENTS = Syntax(
    key=(b"<arg_key>", b"</arg_key><arg_value>", b"<\n"),
    string=(b"", b"</arg_value>"),
    never=(b"<arg_key>",),
    end=b"</tool_call>",
    element=b"</arg_value>",
    inner=JSON,
)
TYPED_ELEMENTS = Syntax(
    key=(b'<arg name="', b'" string="', b'"\n'),
    string=(b'true">', b"</arg>"),
    never=(b'\n<arg name="',),
    end=b"</invoke>",
    element=b"</arg>",
    label=b'false">',
    inner=JSON,
)
GEMMA_VALUES = Syntax(key=(b"", b":", b':,}<"\n'), string=(b'<|"|>', b'<|"|>'))
PYTHON_VALUES = Syntax(python=True, key=(b"", b"=", b"=,)'\"\n"), end=b")", inner=Syntax(python=True))

NAMED, TYPED = '{~"name":~"', '{~"type":~"function",~"name":'
CALL_TAGS = ("<tool_call>", "</tool_call>")
FENCE = ("<｜calls▁begin｜>", "<｜call▁begin｜>", "<｜sep｜>", "<｜call▁end｜>", "<｜calls▁end｜>")

ORACLE_FORMATS = {
    "hermes": OracleFormat(
        (("<tool_call>", f"~{NAMED}"),), '",~"arguments":', "~}~</tool_call>", f"~<tool_call>~{NAMED}",
        tags=CALL_TAGS, never=(f'{NAMED}…",~"arguments"',),
    ),
    "qwen-xml": OracleFormat(
        (("<tool_call>", "~<function="), ("<function=", "")), ">\n", "~</tool_call>",
        "~<tool_call>~<function=", tags=CALL_TAGS, syntax=QWEN_ELEMENTS,
    ),
    "mistral": OracleFormat(
        (("[TOOL_CALLS]", f"~[~{NAMED}"),), '",~"arguments":', ',~"id":~"#########"~}', f"~,~{NAMED}", "~]~",
        tags=("[TOOL_CALLS]",), never=(f'{NAMED}…",~"arguments"',),
    ),
    "mistral-v13": OracleFormat(
        (("[TOOL_CALLS]", ""),), "[ARGS]", "", "~[TOOL_CALLS]", tags=("[TOOL_CALLS]", "[ARGS]"),
    ),
    "llama3": OracleFormat(
        (('^{~"name":', '~"'), (f"^{TYPED}", '~"'), ("<|python_tag|>", f"~{NAMED}"),
         ("<|python_tag|>", f'~{TYPED}~"')),
        '",~"parameters":', "~}", None, never=(f'{NAMED}…",~"parameters"',),
    ),
    "fenced": OracleFormat(
        ((FENCE[0], f"~{FENCE[1]}~function~{FENCE[2]}"), (FENCE[1], f"~function~{FENCE[2]}")),
        "\n```json\n", f"~```~{FENCE[3]}", f"~{FENCE[1]}~function~{FENCE[2]}", f"~{FENCE[4]}~", tags=FENCE,
    ),
    "react": OracleFormat((("Action:", "·"),), "\nAction~Input:", "", None),
    "glm": OracleFormat(
        (("<tool_call>", ""),), "", "", "~<tool_call>",
        tags=(*CALL_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"), syntax=GLM_ELEMENTS,
    ),
    "typed": OracleFormat(
        (("<calls>", '~<invoke~name="'), ('<invoke name="', "")), '">\n', "", '~<invoke~name="', "~</calls>~",
        tags=("<calls>", "</calls>"), never=("</invoke>", '<invoke~name="…">'), syntax=TYPED_ELEMENTS,
    ),
    "gemma": OracleFormat(
        (("<|tool_call>", "~call:"),), "{", "~<tool_call|>", "~<|tool_call>~call:",
        tags=("<|tool_call>", "<tool_call|>", '<|"|>'), never=("call:…{",), syntax=GEMMA_VALUES,
    ),
    "python": OracleFormat(
        (("<|calls|>", "~[·"),), "(", "", "~,·", "~]~<|done|>~",
        tags=("<|calls|>", "<|done|>"), never=("^[…(…=",), syntax=PYTHON_VALUES,
    ),
}  # fmt: skip
