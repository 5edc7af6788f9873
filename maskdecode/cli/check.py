"""`maskdecode check`: a model's format, what a catalog holds, and what of it the mask cannot enforce."""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterable

import maskdecode
from maskdecode.cli.files import load_tools
from maskdecode.cli.models import load_tokenizer
from maskdecode.cli.terminal import counted, one_line
from maskdecode.compiler.fragments import Settings
from maskdecode.compiler.program import compile_program
from maskdecode.errors import MaskdecodeError
from maskdecode.formats import FORMATS, HERMES, write_calls
from maskdecode.schema.shapes import Object, Value
from maskdecode.templates.detection import detect

_SAMPLE = "get_weather", {"city": "Paris", "days": 2}, "a1B2c3D4e"
_WORD_BREAK = re.compile(r"(?<=[_.:/-])(?=[^_.:/-])|(?<=[a-z0-9])(?=[A-Z])")


def check(options: argparse.Namespace) -> int:
    if not (options.tools or options.model):
        raise MaskdecodeError("There is nothing to check. Give a FILE of tools, or --model, or both.")
    tools = load_tools(options.tools) if options.tools else ()
    if options.model:
        settings = _show_model(options.model, options.format)
    else:
        settings = Settings(FORMATS.get(options.format, HERMES))
    if not options.tools:
        return 0
    if options.model:
        print()
    program = compile_program(tools, settings._replace(undeclared_keys=options.undeclared_keys))
    signatures = [_signature(name, fragment.root) for name, fragment in program.fragments.items()]
    gaps = program.unenforced
    groups = prefix_groups(tool.name for tool in tools)
    width = max(map(len, groups), default=0)

    _section(counted(len(tools), "tool"), signatures)
    print()
    _section(
        counted(len(groups), "prefix group"),
        (f"{pattern:<{width}}  {counted(size, 'tool')}" for pattern, size in groups.items()),
    )
    print()
    _section(
        counted(len(gaps), "unenforced keyword"),
        (f"{gap.tool}: {gap.keyword} at {gap.path or 'the root'}: {gap.reason}" for gap in gaps),
    )
    return 1 if gaps and options.strict else 0


def _show_model(name: str, format: str) -> Settings:
    codec = maskdecode.compile([], load_tokenizer(name), format=format).engine.codec
    call_format, settings = codec.format, codec.program.settings
    if format != "auto":
        origin = "as --format says"
    elif detect(codec.template, codec.vocabulary).format:
        origin = "read from the chat template"
    else:
        origin = "as the chat template writes no calls"
    markers = [text.strip() for text in call_format.thinking or ["none"]]
    if call_format.thinking and not settings.thinks:
        markers.append("masked unless max_thinking is given, as the chat template knows no thinking")
    ends = (f"{token} {codec.vocabulary.spell([token]).decode(errors='replace')}" for token in codec.end_ids)

    _section("format", [f"{call_format.name}, {origin}"])
    _section("a call", write_calls(call_format, [_SAMPLE]).split("\n"))
    _section("think markers", markers)
    _section("end tokens", ends)
    return settings


def prefix_groups(names: Iterable[str]) -> dict[str, int]:
    """The size of each group of tools that begin with the same words, by its shortest pattern."""
    names = sorted(names)
    prefixes = {name[: found.start()] for name in names for found in _WORD_BREAK.finditer(name)}
    members: dict[str, list[str]] = defaultdict(list)
    for name in names:
        for length in range(1, len(name) + 1):
            if name[:length] in prefixes:
                members[name[:length]].append(name)
    shortest = {tuple(members[prefix]): prefix for prefix in sorted(members, reverse=True)}
    return dict(sorted((f"{prefix}*", len(group)) for group, prefix in shortest.items() if len(group) > 1))


def _signature(name: str, root: Value) -> str:
    alternatives = [shape for shape in root.shapes if isinstance(shape, Object)]
    if not alternatives:
        return f"{name}: never offered"
    keys = dict.fromkeys(key for shape in alternatives for key in shape.properties)
    marked = [key if all(key in shape.required for shape in alternatives) else f"{key}?" for key in keys]
    is_open = any(shape.extras for shape in alternatives)
    return f"{name}({', '.join(marked + ['...'] * is_open)})"


def _section(title: str, lines: Iterable[str]) -> None:
    print(title)
    for line in lines:
        print(f"  {one_line(line)}")
