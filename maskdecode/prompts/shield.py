"""Hides text from a chat template behind placeholders, so that it comes out as it went in, and as text."""

import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from maskdecode.tokens.vocabulary import Vocabulary

# Letters and digits pass through any template filter, and no message can guess these.
_SHIELD = secrets.token_hex(12)
_PLACEHOLDER = re.compile(f"{_SHIELD}([0-9a-f]+)[xy]")
_WRAPPED_ARGUMENTS = re.compile(rf'\{{\s*"arguments":\s*"({_SHIELD}[0-9a-f]+y)"\s*\}}')


def shielded(value: Any, vocabulary: Vocabulary, keep: Collection[str] = ()) -> Any:
    """A copy of JSON-like data in which no string spells a markup token, but for those in `keep`."""
    if isinstance(value, str):
        return vocabulary.markup_pattern.sub(
            lambda found: found[0] if found[0] in keep else f"{_hidden(found[0])}x", value
        )
    if isinstance(value, Mapping):
        return {shielded(key, vocabulary): shielded(item, vocabulary) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [shielded(item, vocabulary) for item in value]
    return value


def wrapped_arguments(text: str) -> dict[str, str]:
    """A dict, as templates need, for arguments that are no JSON object."""
    return {"arguments": f"{_hidden(text)}y"}


def with_arguments_unwrapped(rendered: str) -> str:
    """Takes that dict away where it was written as JSON. In any other syntax it is one argument."""
    return _WRAPPED_ARGUMENTS.sub(r"\1", rendered)


def unshield(text: str) -> str:
    """Rendered text as the model reads it."""
    return _PLACEHOLDER.sub(lambda hidden: bytes.fromhex(hidden[1]).decode(errors="surrogatepass"), text)


def _hidden(text: str) -> str:
    return _SHIELD + text.encode(errors="surrogatepass").hex()
