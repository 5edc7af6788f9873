"""A catalog compiled for one tokenizer, and everything that starts from it."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from maskdecode.compiler.markup import compile_markup
from maskdecode.compiler.program import compile_catalog
from maskdecode.errors import MaskdecodeError, MaskdecodeWarning, SchemaError, TokenizerError
from maskdecode.formats import THINK_CLOSE, THINK_OPEN, format_named
from maskdecode.runtime.batch import Batch
from maskdecode.runtime.cpu_batch import CpuBatch
from maskdecode.runtime.matcher import Matcher
from maskdecode.runtime.starts import Starts
from maskdecode.schema.shapes import Unenforced
from maskdecode.schema.validation import Validator
from maskdecode.spec.choice import as_choice
from maskdecode.spec.reply import Reply
from maskdecode.spec.tools import Tool, read_tools
from maskdecode.text import prompting
from maskdecode.text.parsing import parse
from maskdecode.text.streaming import Stream
from maskdecode.text.turns import open_turn
from maskdecode.tokens.lexicon import Reading, read_lexicon
from maskdecode.tokens.vocabulary import Vocabulary, read_vocabulary, tokenizer_name
from maskdecode_kernels.context import Context
from maskdecode_kernels.jit import load_kernels

if TYPE_CHECKING:
    from maskdecode.generate.processor import Processor

MAX_VOCAB_SIZE = 1 << 24


def compile(
    tools: Any,
    tokenizer: Any,
    *,
    format: str = "hermes",
    vocab_size: int | None = None,
    eos_token_ids: int | Iterable[int] | None = None,
    undeclared_keys: Literal["forbid", "allow"] = "forbid",
    key_order: Literal["any", "declared"] = "any",
    strict: bool = False,
) -> Guide:
    """Compile a catalog, once. Which of its tools are allowed is chosen later, turn by turn.

    `vocab_size` is the width of the model's logits, and `eos_token_ids` are the ids that end its turn; both
    default to what the tokenizer says. With `strict`, a keyword that the mask cannot enforce is an error.
    """
    _check_switch("undeclared_keys", undeclared_keys, ("forbid", "allow"))
    _check_switch("key_order", key_order, ("any", "declared"))
    guide = Guide(read_tools(tools), tokenizer, format, vocab_size, eos_token_ids, undeclared_keys, key_order)
    if guide.unenforced:
        summary = _summary(guide.unenforced)
        if strict:
            raise SchemaError(
                f"{summary} Change the schema, or leave out strict=True to have `parse` check it."
            )
        warnings.warn(
            f"{summary} See `guide.unenforced`; `parse` checks calls in full.", MaskdecodeWarning, 2
        )
    prompting.warn_of_other_format(tokenizer, guide._wire)
    return guide


class Guide:
    """Made by `compile`. It never changes, and is safe to share between threads.

    Wherever a method takes a choice, it also takes an OpenAI or Anthropic `tool_choice`.
    """

    def __init__(
        self,
        tools: tuple[Tool, ...],
        tokenizer: Any,
        format: str,
        vocab_size: int | None,
        eos_token_ids: int | Iterable[int] | None,
        undeclared_keys: str,
        key_order: str,
    ) -> None:
        self._wire = wire = format_named(format)
        self._vocabulary = vocabulary = read_vocabulary(tokenizer)
        self.tools, self.tokenizer, self.format = tools, tokenizer, format
        self.vocab_size = _checked_width(vocab_size, vocabulary)
        self._mask_words = -(-self.vocab_size // 32)
        self.eos_token_ids = _checked_ends(eos_token_ids, tokenizer, vocabulary, self.vocab_size)
        self._undeclared_keys, self._key_order = undeclared_keys, key_order

        markup = compile_markup(wire, vocabulary.thinks, vocabulary.adds_space)
        catalog = compile_catalog(tools, wire, markup, undeclared_keys, key_order)
        self._tables, self._roots, self.unenforced = catalog.tables, catalog.roots, catalog.unenforced
        self._starts = Starts(catalog, markup)
        self._allowed_words = self._starts.allowed_words
        self._parameters = {tool.name: tool.parameters for tool in tools}
        self._validators: dict[str, Validator] = {}

        load_kernels()
        self._tags = (*wire.tags, THINK_OPEN, THINK_CLOSE)
        tag_ids = vocabulary.control & {vocabulary.markup.get(tag) for tag in self._tags}
        reading = Reading(self.vocab_size, self.eos_token_ids, tag_ids, markup.tags, wire.xml is not None)
        self._index, self._lexicon = read_lexicon(vocabulary, reading)
        # Matchers hold the GIL, so they can share one context. A batch releases it, and borrows its own.
        self._context = self._new_context()
        self._spare_contexts: list[Context] = []

    def __repr__(self) -> str:
        return f"<Guide of {len(self.tools)} tools, {self.format}, for {tokenizer_name(self.tokenizer)}>"

    def __deepcopy__(self, memo: Any) -> Guide:
        return self  # a copy would hold the addresses of this guide's arrays, and could outlive them

    def __reduce__(self) -> Any:
        raise TypeError("A guide cannot be pickled. Send its tools, and compile them in each process.")

    def __copy__(self) -> Guide:
        return self

    def allowed(self, choice: Any) -> tuple[str, ...]:
        """The names of the tools that `choice` lets the model call, in the catalog's order."""
        return self._starts.names(as_choice(choice))

    def prefill(self, choice: Any) -> prompting.Prefill:
        """The text that steers a reply with no processor, and whether it alone pins the subset."""
        return prompting.prefill(self, choice)

    def prompt(self, messages: Any, choice: Any = None, **template_options: Any) -> list[int]:
        """The chat template with all tools, and then the prefill of `choice`."""
        return prompting.prompt(self, messages, choice, **template_options)

    def processor(self, choice: Any = None, *, finish_within: int | None = None) -> Processor:
        """A logits processor for `generate`, for one choice or a list with one for each prompt.

        With `finish_within`, every row ends validly within that many new tokens.
        """
        from maskdecode.generate.processor import Processor

        return Processor(self, choice, finish_within)

    def parse(self, ids_or_text: Any) -> Reply:
        """The last assistant turn, with each call checked against its tool's whole schema."""
        return parse(self, ids_or_text)

    def stream(self, *, after: Any = None) -> Stream:
        """Parses one turn while it is being written. `after` is the prompt."""
        return Stream(self, after=after)

    def matcher(self, choice: Any = None, *, after: Any = None) -> Matcher:
        """One sequence at the start of an assistant turn, or behind what the prompt `after` holds of one."""
        start = self._starts[as_choice(choice)]
        return Matcher(self, start, [] if after is None else open_turn(self, after))

    def batch(self, choices: Sequence[Any], *, device: Any = "cpu", history: int = 1) -> Batch:
        """A sequence for each choice, kept on `device`. Each can be rolled back by `history` tokens."""
        kind = str(device).partition(":")[0]
        if kind == "cpu":
            return CpuBatch(self, choices, history)
        if kind != "cuda":
            raise MaskdecodeError(
                f'A batch is kept on "cpu" or "cuda", not {device!r}. One on the CPU masks logits anywhere.'
            )
        import torch

        try:
            from maskdecode.runtime.cuda_batch import CudaBatch
        except ImportError as error:
            raise MaskdecodeError(
                'A batch on a GPU needs maskdecode\'s `cuda` extra. Install it, or pass device="cpu".'
            ) from error
        return CudaBatch(self, choices, history, torch.device(device))

    def _validator(self, name: str) -> Validator:
        if name not in self._validators:
            self._validators[name] = Validator(self._parameters[name], self._undeclared_keys)
        return self._validators[name]

    def _new_context(self) -> Context:
        return Context(self._tables, self._lexicon, self._allowed_words)


def _check_switch(name: str, value: Any, options: tuple[str, str]) -> None:
    if value not in options:
        raise MaskdecodeError(f"{name} is {value!r}: pass {options[0]!r} or {options[1]!r}.")


def _checked_width(given: Any, vocabulary: Vocabulary) -> int:
    if given is None:
        return len(vocabulary.spellings)
    # A model may lack some of the added tokens, but not the tokenizer's own.
    least = len(vocabulary.spellings) - len(vocabulary._added)
    if not hasattr(given, "__index__") or not least <= given <= MAX_VOCAB_SIZE:
        raise TokenizerError(
            f"vocab_size is {given!r}, and the tokenizer has {len(vocabulary.spellings):,} tokens. Pass the "
            "width of the model's logits, as in model.config.vocab_size."
        )
    return operator.index(given)


def _checked_ends(given: Any, tokenizer: Any, vocabulary: Vocabulary, width: int) -> tuple[int, ...]:
    given = given.tolist() if hasattr(given, "tolist") else given
    if given is None:
        ends = [token for token in vocabulary.end_ids if token < width]
    else:
        ends = list(given) if isinstance(given, Iterable) else [given]
    if not ends:
        raise TokenizerError(
            f"No token ends a turn of {tokenizer_name(tokenizer)}. Pass eos_token_ids=[...]."
        )
    for token in ends:
        if not hasattr(token, "__index__") or not 0 <= token < width:
            raise TokenizerError(f"eos_token_ids holds {token!r}: pass token ids from 0 to {width - 1}.")
    return tuple(dict.fromkeys(map(operator.index, ends)))


def _summary(unenforced: tuple[Unenforced, ...]) -> str:
    first, others = unenforced[0], len(unenforced) - 1
    more = f", nor {others} more" if others else ""
    place = f"{'#' + first.path!r} of tool {first.tool!r}"
    return f"The mask cannot enforce {first.keyword!r} at {place} ({first.reason}){more}."
