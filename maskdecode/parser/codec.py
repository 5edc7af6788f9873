"""All that reading and writing a model's text depends on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from maskdecode.compiler.program import Program
from maskdecode.formats import Format
from maskdecode.parser.headers import TurnLayout
from maskdecode.tokens.template import ChatTemplate
from maskdecode.tokens.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class Codec:
    """A program, and the tokens and template in which one model's turns are written."""

    program: Program
    vocabulary: Vocabulary
    template: ChatTemplate
    vocab_size: int  # the width of the logits
    end_ids: tuple[int, ...]
    generation_prompt: Callable[[ChatTemplate], str]  # asked only if the format names no headers

    def under(self, program: Program) -> "Codec":
        """The same for another program in the same format."""
        if program is self.program:
            return self
        codec = replace(self, program=program)
        vars(codec)["layout"] = self.layout  # finding it renders the template
        return codec

    @property
    def format(self) -> Format:
        return self.program.format

    @cached_property
    def tags(self) -> tuple[str, ...]:
        """The markup tokens that a turn may hold."""
        return self.format.tags

    @cached_property
    def layout(self) -> TurnLayout:
        generation_prompt = partial(self.generation_prompt, self.template)
        return TurnLayout(self.vocabulary, generation_prompt, self.format, self.end_ids, self.vocab_size)
