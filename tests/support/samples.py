"""A small catalog that has every kind of schema the oracle knows, and turns as the templates write them."""

import json

from maskdecode.formats import Format, KeywordArguments, XmlArguments

FORMATS = ("hermes", "qwen-xml", "mistral", "mistral-v13", "llama3")

# The other ways to write arguments, after GLM, DeepSeek V4, Gemma 4 and LFM2.
SYNTAXES = (
    Format(
        "glm", "<tool_call>", "", "", "", "", "<tool_call>",
        tags=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        xml=XmlArguments("<arg_key>", "</arg_key><arg_value>", "</arg_value>", "</tool_call>"),
    ),
    Format(
        "typed", "<calls>", "\n", '<invoke name="', '">\n', "", "\n", "\n</calls>", ("<calls>", "</calls>"),
        xml=XmlArguments(
            '<arg name="', '" string="', "</arg>\n", "</invoke>", types=('true">', *['false">'] * 5)
        ),
    ),
    Format(
        "gemma", "<|tool_call>", "", "call:", "{", "<tool_call|>", "<|tool_call>",
        tags=("<|tool_call>", "<tool_call|>", '<|"|>'), compact=True,
        keywords=KeywordArguments(":", "}", quote='<|"|>', escaped=False, nested=True),
    ),
    Format(
        "python", "<|calls|>", "[", "", "(", "", ", ", "]<|done|>", ("<|calls|>", "<|done|>"),
        keywords=KeywordArguments(quote="'", python=True),
    ),
)  # fmt: skip

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def record(properties, *required, **keywords):
    return {"type": "object", "properties": properties, "required": list(required), **keywords}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


SCHEMAS = {
    "get": record({}),
    "get_file": record({"path": STRING, "paths": array(STRING), "p": INTEGER, "never": False}, "path"),
    "browser_open": record(
        {
            "url": {"type": "string", "minLength": 2, "maxLength": 5},
            "zoom": {"type": "number"},
            "new": {"type": "boolean"},
            "tab": {"type": "integer", "minimum": -3, "maximum": 120},
        },
        "url",
        "new",
    ),
    "browser_click": record(
        {
            "button": {"enum": ["left", "le", "", 'a"b\\', "é😀", "x\n", 1, 10, 2.5, None, True]},
            "kind": {"const": "click"},
            "clé": {"type": ["string", "null"], "maxLength": 3},
            "times": {"type": "integer", "nullable": True},
        },
        "button",
    ),
    "fs.grid": record(
        {
            "rows": array(array(INTEGER, maxItems=2), minItems=1, maxItems=3),
            "pair": array(False, prefixItems=[STRING, {"type": "boolean"}], minItems=1),
            "some": record({"a": NULL, "b": NULL, "c": NULL}, "c", minProperties=2, maxProperties=2),
        }
    ),
    "tree": record({"top": {"$ref": "#/$defs/node"}}, "top")
    | {"$defs": {"node": record({"id": INTEGER, "kids": array({"$ref": "#/$defs/node"})}, "id")}},
    "union": record(
        {
            "shape": {
                "anyOf": [
                    record({"kind": {"const": "dot"}, "r": INTEGER}, "kind", "r"),
                    record({"kind": {"const": "box"}, "r": STRING, "w": {"type": "number"}}, "kind"),
                    NULL,
                ]
            },
            "list": {"anyOf": [array(INTEGER, minItems=2), array(STRING, maxItems=1)]},
            "either": {"anyOf": [STRING, {"type": "integer", "minimum": 10, "maximum": 99}]},
        }
    ),
    "天气": record({"城市": STRING}),
}

OPEN_SCHEMAS = {
    "store": record({"value": {}, "meta": {"type": "object"}}, "value"),
    "count": record({"a": STRING, "never": False}, "a", "b", additionalProperties=INTEGER),
}
"""These have free-form keys, which the oracle is slow to try on a large vocabulary."""

CALLS = [
    ("get", {}),
    (
        "get_file",
        {"p": -18446744073709551615, "path": 'a "b"\n</tool_call>[TOOL_CALLS]é😀', "paths": ["", "x"]},
    ),
    ("browser_open", {"new": False, "zoom": 1.5e-07, "url": "é😀/a", "tab": 120}),
    ("browser_click", {"clé": None, "button": 'a"b\\', "times": 3, "kind": "click"}),
    ("fs.grid", {"rows": [[1, 2], [], [3]], "pair": ["a", True], "some": {"c": None, "a": None}}),
    ("tree", {"top": {"kids": [{"id": 1}, {"id": 2, "kids": []}], "id": 0}}),
    ("union", {"shape": {"r": "5", "kind": "box"}, "list": [1, 2], "either": "5"}),
    ("天气", {"城市": "北京"}),
]

OPEN_CALLS = [
    ("store", {"value": [{"k": {"k": None, "kk": 1.5}}, "x"], "meta": {"é": [], "": True}}),
    ("count", {"z": 1, "b": 2, "a": "3"}),
]


def tools_of(schemas):
    return [{"name": name, "parameters": parameters} for name, parameters in schemas.items()]


def written(format, calls):
    """Calls, as (name, arguments) pairs, the way that the format's chat templates write them."""

    def dump(value):
        return json.dumps(value, ensure_ascii=False)

    def function(name, arguments):
        values = {key: dump(one) if isinstance(one, list | dict) else one for key, one in arguments.items()}
        parameters = "".join(f"<parameter={key}>\n{one}\n</parameter>\n" for key, one in values.items())
        return f"<function={name}>\n{parameters}</function>"

    def gemma(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{gemma(one)}" for key, one in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(gemma, value)) + "]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else dump(value)

    def each(call, member, joint=""):
        def fill(key, one):
            is_string = isinstance(one, str)
            return member.format(key, one if is_string else dump(one), dump(is_string), one)

        return [call.format(name, joint.join(map(fill, given, given.values()))) for name, given in calls]

    format = getattr(format, "name", format)
    if format == "glm":
        return "".join(each("<tool_call>{}{}</tool_call>", "<arg_key>{}</arg_key><arg_value>{}</arg_value>"))
    if format == "typed":
        invoked = each('<invoke name="{}">\n{}</invoke>\n', '<arg name="{0}" string="{2}">{1}</arg>\n')
        return f"<calls>\n{''.join(invoked)}</calls>"
    if format == "gemma":
        return "".join(f"<|tool_call>call:{name}{gemma(given)}<tool_call|>" for name, given in calls)
    if format == "python":
        return f"<|calls|>[{', '.join(each('{}({})', '{0}={3!r}', ', '))}]<|done|>"
    objects = [{"name": name, "arguments": arguments} for name, arguments in calls]
    if format == "hermes":
        return "\n".join(f"<tool_call>\n{dump(call)}\n</tool_call>" for call in objects)
    if format == "qwen-xml":
        return "\n".join(f"<tool_call>\n{function(*call)}\n</tool_call>" for call in calls)
    if format == "mistral":
        return "[TOOL_CALLS]" + dump([call | {"id": f"abcDEF{at:03}"} for at, call in enumerate(objects)])
    if format == "mistral-v13":
        return "".join(f"[TOOL_CALLS]{name}[ARGS]{dump(arguments)}" for name, arguments in calls)
    ((name, arguments),) = calls
    return dump({"name": name, "parameters": arguments})


def several(format, calls):
    """`calls`, or the first of them where a turn holds only one."""
    return calls[:1] if format == "llama3" else calls


def streamed(guide, ids, chunk_size, **options):
    """The stream's reply, and the message that a client would put together from its deltas."""
    stream = guide.stream(**options)
    deltas = [one for at in range(0, len(ids), chunk_size) for one in stream.feed(ids[at : at + chunk_size])]
    deltas += stream.finish()
    message = {"content": "", "reasoning_content": "", "tool_calls": []}
    for delta in deltas:
        ((kind, piece),) = delta.items()
        if kind != "tool_calls":
            message[kind] += piece
        elif "id" in piece[0]:
            assert piece[0]["index"] == len(message["tool_calls"])
            message["tool_calls"].append({"id": piece[0]["id"], **piece[0]["function"]})
        else:
            message["tool_calls"][piece[0]["index"]]["arguments"] += piece[0]["function"]["arguments"]
    return stream.reply, message


def assert_stream_agrees(guide, ids, chunk_size, after=()):
    """Stream and parse give one reply, and the deltas add up to it. Returns that reply."""
    reply, message = streamed(guide, ids, chunk_size, after=after or None)
    assert reply == guide.parse([*after, *ids])
    assert (message["content"], message["reasoning_content"]) == (reply.text, reply.thinking)
    assert len(message["tool_calls"]) - len(reply.calls) in (0, reply.truncated)
    for call, sent in zip(reply.calls, message["tool_calls"], strict=False):
        assert (sent["id"], sent["name"]) == (call.id, call.name)
        assert call.errors or json.loads(sent["arguments"]) == call.arguments
    return reply
