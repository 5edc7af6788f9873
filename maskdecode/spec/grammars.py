"""Text under a grammar, as a JSON Schema: the input of OpenAI's custom tools, and a turn of bare text.

Three keywords of the library's own say what JSON Schema cannot, so all that handles schemas handles these.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from maskdecode.errors import ChoiceError, SchemaError
from maskdecode.spec.declared import Declared

GRAMMAR = "x-grammar"  # of a string: the fields of a GrammarSource
CUSTOM = "x-custom"  # of arguments: they stand for a custom tool's text
BARE = "x-bare"  # of an answer: it is written as it is, and not as JSON

SYNTAXES = {"lark": "Lark grammar", "gbnf": "GBNF grammar", "regex": "regular expression"}

_GBNF_RULE = re.compile(r"(?m)^[ \t]*[\w-]+\s*::=")
_FLAGS = re.compile(r"(?<!\\)\(\?[a-z]+[:)]")


class GrammarSource(NamedTuple):
    syntax: str  # one of SYNTAXES, where a regex is Rust's; or "ecmascript", for one as JSON Schema has it
    definition: str


def custom_tool(description: str, format: Any, where: str) -> tuple[str, Declared]:
    """The description, which shows the grammar since templates drop unknown keywords, and the arguments."""
    shown = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    text: dict[str, Any] = {"type": "string"}
    if grammar := _read_format(format, where):
        text[GRAMMAR] = grammar._asdict()
        rule = f"The whole input must match this {SYNTAXES[grammar.syntax]}:\n{grammar.definition}"
        description = f"{description}\n\n{rule}" if description else rule
    enforced = shown | {"properties": {"input": text}, "additionalProperties": False, CUSTOM: True}
    return description, Declared(shown, enforced)


def _read_format(format: Any, where: str) -> GrammarSource | None:
    match format.model_dump(exclude_none=True) if hasattr(format, "model_dump") else format:
        case None | {"type": "text"}:
            return None
        case {"type": "grammar", "grammar": fields} | ({"type": "grammar"} as fields):
            match fields:
                case {"syntax": str(syntax), "definition": str(definition)} if syntax in SYNTAXES:
                    return GrammarSource(str.__str__(syntax), str.__str__(definition))
    raise SchemaError(
        f'The format of {where} is {format!r:.80}. Write {{"type": "text"}}, or {{"type": "grammar", '
        '"syntax": ..., "definition": "..."} with the syntax "lark", "gbnf" or "regex".'
    )


def bare_text(pattern: Any, grammar: Any, one_of: Any) -> dict[str, Any]:
    """The schema of a turn that is held to one of the three."""
    if sum(given is not None for given in (pattern, grammar, one_of)) != 1:
        raise ChoiceError(
            "text() takes exactly one of pattern=, grammar= and one_of=. For any text, use none()."
        )
    if one_of is not None:
        return {"type": "string", "enum": _read_texts(one_of), BARE: True}
    keyword, definition = ("pattern", pattern) if grammar is None else ("grammar", grammar)
    if not isinstance(definition, str):
        raise ChoiceError(f"{keyword} is {definition!r:.60}. Pass its text, as a string.")
    if grammar is None:
        syntax = "regex" if _FLAGS.search(definition) else "ecmascript"
    else:
        syntax = "gbnf" if _GBNF_RULE.search(definition) else "lark"
    return {"type": "string", GRAMMAR: GrammarSource(syntax, definition)._asdict(), BARE: True}


def is_bare(schema: Any) -> bool:
    return isinstance(schema, Mapping) and schema.get(BARE) is True


def as_keyword(schema: dict[str, Any]) -> str:
    """What `bare_text` was given."""
    match schema:
        case {"x-grammar": {"syntax": syntax, "definition": definition}}:
            return f"{'grammar' if syntax in ('lark', 'gbnf') else 'pattern'}={definition!r:.120}"
    return f"one_of={schema.get('enum')!r:.120}"


def _read_texts(given: Any) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    if not texts or not all(isinstance(text, str) for text in texts):
        raise ChoiceError(f"one_of is {given!r:.60}. Pass a list of one or more strings.")
    return list(dict.fromkeys(texts))
