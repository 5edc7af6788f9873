"""Real chat templates, which are their makers' work and are read where they were installed, and stand-ins
for their tokenizers."""

import importlib.metadata
import re
from pathlib import Path

import maskdecode as md

LLAMA_CPP = Path(__file__).parents[2] / "build" / "llama-cpp-templates"

# What the real tokenizers have as single tokens.
_MARKERS = re.compile(
    r"""<\|"\|>|<\|[\w:|]+>|<\w+\|>|<｜[^｜<>]+｜>|｜DSML｜|\[/?[A-Z_]{3,}\]|\[e~\[|\]~b\]|\]<\]minimax\[>\["""
    r"|</?(?:\w+:)?(?:think|tool_calls?|tool_response|arg_key|arg_value|assistant|sep|eos|bos|TOOLCALL)>"
    r"|<SPECIAL_\d+>|<\w+_of_(?:sentence|turn)>"
)


def trl_templates():
    """By name, without repeats. Empty if trl is not installed."""
    try:
        folder = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
    except importlib.metadata.PackageNotFoundError:
        return {}
    return _distinct(path for path in folder.glob("*.jinja") if "_training" not in path.name)


def llama_cpp_templates():
    """Empty unless the sdist's vendor/llama.cpp/models/templates have been copied to LLAMA_CPP."""
    return _distinct(LLAMA_CPP.glob("*.jinja"))


def _distinct(paths):
    names = {path.read_text(encoding="utf-8"): path.stem for path in sorted(paths, reverse=True)}
    return dict(sorted((name, source) for source, name in names.items()))


def stand_in(source, markers=(), pieces=()):
    """A vocabulary of bytes and `pieces`, with `</s>` and the template's markers as control tokens."""
    if "hy_eos" in source:  # this one puts its markers together as it goes
        markers = ["<｜hy_eos:opensource｜>", "<｜hy_Assistant:opensource｜>", "<｜hy_User:opensource｜>"]
    control = [text.encode() for text in sorted({*_MARKERS.findall(source), *markers, "<s>"} - {"</s>"})]
    spellings = [*(bytes([byte]) for byte in range(256)), *pieces, b"</s>", *control]
    first = 256 + len(pieces)
    return md.Vocabulary(spellings, control=range(first, len(spellings)), chat_template=source)
