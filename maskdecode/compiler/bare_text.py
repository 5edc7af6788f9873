"""A turn of bare text, as a rewriting of its normal form: each text ends in a character that no bytes spell.

The machine never takes that character. It allows an end token wherever it could.
"""

from maskdecode.automata.cache import cached
from maskdecode.automata.dfa import ANY_TEXT, Dfa, TooManyStates, accepts, complement, from_words, intersect
from maskdecode.automata.nfa import concatenate
from maskdecode.errors import LimitError
from maskdecode.formats import Format
from maskdecode.formats.prose import banned_in_text, closer, thinking_starts
from maskdecode.schema.scalars.lengths import text_shape
from maskdecode.schema.shapes import Shape, Strings, Text, Value
from maskdecode_kernels.machine.layout import END_OF_TEXT

END = chr(END_OF_TEXT)


def as_bare_text(root: Value, format: Format) -> Value:
    """The strings of `root` that cannot be taken for the format's markup, with what may end them."""
    closing = "".join(closer(format, format.text)).rstrip() if format.text else ""
    endings = list(dict.fromkeys([closing, ""]))
    try:
        shapes = [_written(shape, _like_markup(format), endings) for shape in root.shapes]
    except TooManyStates as reason:
        raise LimitError(
            f"The text is too large for the {format.name} format: {reason}. Simplify it."
        ) from None
    return Value([shape for shape in shapes if shape])


def _written(shape: Shape, like_markup: Dfa, endings: list[str]) -> Shape | None:
    if isinstance(shape, Strings):
        kept = [word for word in shape.values if not accepts(like_markup, word)]
        return (
            Strings(frozenset(word + ending + END for word in kept for ending in endings)) if kept else None
        )
    if not isinstance(shape, Text):
        return None
    language = shape.language
    if intersect(language, like_markup).states:
        language = intersect(language, complement(like_markup))
    if shape.min_length or shape.max_length is not None:  # then the ending must have one length
        endings = endings[:1]
    if endings[0]:
        language = concatenate(language, from_words(endings))
    added = len(endings[0]) + 1
    fewest = shape.min_length and shape.min_length + added
    most = None if shape.max_length is None else shape.max_length + added
    return text_shape(language.followed_by(END_OF_TEXT), fewest, most)


@cached
def _like_markup(format: Format) -> Dfa:
    """Within a block, a text holds no marker. Without one, it only must not begin as thinking does."""
    if format.text:
        return concatenate(ANY_TEXT, from_words(banned_in_text(format)), ANY_TEXT)
    return concatenate(from_words(thinking_starts(format)), ANY_TEXT)
