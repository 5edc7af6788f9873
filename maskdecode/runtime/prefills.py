"""The part of a prefill that is safe to fix in a prompt's tokens. Only the mask can tell which that is."""

from maskdecode.formats.prose import closer, opener
from maskdecode.parser.codec import Codec
from maskdecode.parser.turns import open_turn
from maskdecode.prompts.prefills import prefill
from maskdecode.runtime.engine import Engine
from maskdecode.runtime.matcher import Matcher
from maskdecode.spec.choice import Choice


def prefill_ids(engine: Engine, choice: Choice, prompt: list[int]) -> list[int]:
    codec = engine.codec
    text = prefill(engine.program_for(choice), choice).text
    if not text:
        return []
    written = open_turn(codec, prompt)
    if _may_think(codec, choice, written):
        return []
    # The forced tokens hold back any that the model might rather spell as part of a longer one.
    kept, rest = [], text.encode().replace(b" ", b"")  # a format's spaces are optional
    for token in Matcher(engine, engine.start(choice), written).forced():
        spelling = codec.vocabulary.spellings[token].replace(b" ", b"")
        if not rest or not rest.startswith(spelling):
            break
        kept.append(token)
        rest = rest[len(spelling) :]
    # A prefill that the processor could not find again, for want of a role header, would be written twice.
    return kept if open_turn(codec, prompt + kept) == written + kept else []


def _may_think(codec: Codec, choice: Choice, written: list[int]) -> bool:
    format = codec.format
    if not format.thinking:
        return False
    turn, (closing, _) = codec.layout.spell(written).decode(errors="replace"), closer(format, format.thinking)
    return closing not in turn and (codec.program.may_think(choice) or opener(format.thinking) in turn)
