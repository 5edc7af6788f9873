"""Reads and checks what a user hands to `Vocabulary`."""

from collections.abc import Iterable, Mapping
from typing import Any

from maskdecode.errors import MaskdecodeError, TokenizerError
from maskdecode.spec.checks import token_ids
from maskdecode.tokens.markers import TAG
from maskdecode.tokens.readers.contents import Contents, Encode, WithoutDummySpace


def read(given: Any, control: Any, encode: Encode | None) -> Contents:
    is_listed = isinstance(given, Iterable) and not isinstance(given, Mapping | set | frozenset)
    spellings = list(given) if is_listed else []
    strays = [item for item in spellings if not isinstance(item, bytes)] if spellings else [given]
    if strays:
        raise TokenizerError(
            f'spellings is a list of bytes in the order of the ids, with b"" for an id that has no token. It '
            f"cannot be or hold {strays[0]!r:.60}."
        )
    bracketed = (token for token, spelling in enumerate(spellings) if spelling[:1] in (b"<", b"["))
    tags = {token for token in bracketed if TAG.fullmatch(spellings[token].decode(errors="replace"))}
    contents = Contents(spellings, set(_ids("control", control, spellings)), encode, added=tags)
    if encode is not None and _adds_space(encode, contents):
        return contents._replace(encode=WithoutDummySpace(encode), dummy_space="first")
    return contents


def completed(contents: Contents, end_ids: Any, chat_template: Any) -> Contents:
    if not isinstance(chat_template, str | None):
        raise TokenizerError(f"chat_template is the text of a Jinja template, not {chat_template!r:.60}.")
    ends = tuple(dict.fromkeys(_ids("end_ids", end_ids, contents.spellings))) or contents.end_ids
    template = chat_template or contents.chat_template
    return contents._replace(control={*contents.control, *ends}, end_ids=ends, chat_template=template)


def _ids(name: str, given: Any, spellings: list[bytes]) -> list[int]:
    try:
        return token_ids(name, given, len(spellings))
    except MaskdecodeError:
        raise TokenizerError(
            f"{name} is {given!r:.60}: pass a list of ids from 0 to {len(spellings) - 1}."
        ) from None


def _adds_space(encode: Encode, contents: Contents) -> bool:
    """Tries `encode` on one word. One that adds anything but SentencePiece's space is refused."""
    spellings = contents.spellings
    words = (text for token, text in enumerate(spellings) if text.isalnum() and token not in contents.control)
    word = next(words, b"")
    try:
        ids = encode(word.decode())
        spelled = b"".join(spellings[token] for token in token_ids("encode", ids, len(spellings)))
    except (TypeError, MaskdecodeError):
        spelled = None
    if spelled not in (word, b" " + word):
        raise TokenizerError(
            f"The ids that `encode` gives for {word.decode()!r} spell {spelled or 'something else'!r}. Pass "
            "a function from a text to a list of its token ids, with no token added at either end."
        )
    return spelled != word
