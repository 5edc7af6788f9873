"""A catalog compiled for one tokenizer, and everything that starts from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from maskdecode.compiler.fragments import Settings, report_unenforced
from maskdecode.compiler.program import Absence, compile_program, with_tools
from maskdecode.errors import MaskdecodeError
from maskdecode.formats import Format
from maskdecode.parser.codec import Codec
from maskdecode.parser.parsing import parse
from maskdecode.parser.streaming import Stream
from maskdecode.parser.turns import open_turn
from maskdecode.prompts.chat import encode_rendered, render
from maskdecode.prompts.messages import read_messages
from maskdecode.prompts.prefills import Prefill, prefill
from maskdecode.prompts.tool_changes import ToolChanges
from maskdecode.runtime.batches.batch import Batch
from maskdecode.runtime.batches.devices import new_batch
from maskdecode.runtime.engine import Engine
from maskdecode.runtime.matcher import Matcher
from maskdecode.runtime.prefills import prefill_ids
from maskdecode.runtime.reports.explanation import Explanation, explain
from maskdecode.schema.shapes import Unenforced
from maskdecode.spec.checks import require_option
from maskdecode.spec.choice import ChoiceLike, as_choice
from maskdecode.spec.reply import Reply
from maskdecode.spec.tools import MAX_TOOLS, Tool, read_tools
from maskdecode.templates.detection import choose_format, knows_thinking
from maskdecode.templates.traits import generation_prompt
from maskdecode.tokens.logits import end_ids_of, width_of
from maskdecode.tokens.template import ChatTemplate
from maskdecode.tokens.vocabulary import read_vocabulary

if TYPE_CHECKING:
    from maskdecode.models.backends.transformers.processor import Processor

# Not a Sequence, which any misspelt string is too.
_Choices = list[Any] | tuple[ChoiceLike, ...]

_SEE_UNENFORCED = "See `guide.unenforced`; `parse` checks calls in full."


def compile(
    tools: Any,
    tokenizer: Any,
    *,
    format: str | Format = "auto",
    vocab_size: int | None = None,
    eos_token_ids: int | Iterable[int] | None = None,
    undeclared_keys: Literal["forbid", "allow"] = "forbid",
    key_order: Literal["any", "declared"] = "any",
    strict: bool = False,
) -> Guide:
    """Compile a catalog, once. Which of its tools are allowed is chosen later, turn by turn.

    `format` is read from the chat template, unless it is a name or a `Format`. `vocab_size` is the width of
    the model's logits, and `eos_token_ids` are the ids that end its turn; both default to what the tokenizer
    says. With `strict`, a keyword that the mask cannot enforce is an error.

    >>> guide = md.compile([{"name": "get_time"}], tokenizer)
    """
    require_option("undeclared_keys", undeclared_keys, ("forbid", "allow"))
    require_option("key_order", key_order, ("any", "declared"))
    catalog = read_tools(tools)
    vocabulary = read_vocabulary(tokenizer)
    template = ChatTemplate(tokenizer)
    call_format = choose_format(format, template, vocabulary)
    thinks = knows_thinking(format, template, call_format)
    width = width_of(vocabulary, vocab_size)
    ends = end_ids_of(vocabulary, call_format, eos_token_ids, width, template.owner)
    missing_bytes = vocabulary.missing_bytes if call_format.xml or call_format.keywords else b""
    settings = Settings(call_format, vocabulary.adds_space, missing_bytes, undeclared_keys, key_order, thinks)
    program = compile_program(catalog, settings)
    report_unenforced(program.unenforced, strict, _SEE_UNENFORCED)
    return Guide(Codec(program, vocabulary, template, width, ends, generation_prompt), tokenizer, strict)


class Guide:
    """Made by `compile`. It never changes, is safe to share between threads, and pickles as its inputs.

    Wherever a method takes a choice, it also takes an OpenAI or Anthropic `tool_choice`. `engine` is for the
    library's own layers, and may change in any release.
    """

    def __init__(self, codec: Codec, tokenizer: Any, strict: bool, origin: Guide | None = None) -> None:
        self.engine, self.tokenizer = Engine(codec, strict), tokenizer
        self.tools = codec.program.tools
        self.format = codec.format.name
        self.vocab_size = codec.vocab_size
        self.eos_token_ids = codec.end_ids
        self._codec = codec
        self._origin = origin  # of a guide that `at` made: the one before any history

    @property
    def unenforced(self) -> tuple[Unenforced, ...]:
        return self._codec.program.unenforced

    def __repr__(self) -> str:
        return f"<Guide of {len(self.tools)} tools, {self.format}, for {self._codec.template.owner}>"

    def __copy__(self) -> Guide:
        return self

    def __deepcopy__(self, memo: Any) -> Guide:
        return self

    def __reduce__(self) -> Any:
        settings = self._codec.program.settings
        inputs = self.tools, self.tokenizer, settings, self.vocab_size, self.eos_token_ids, self.engine.strict
        return _compile_again, (*inputs, self._codec.program.masked, self._origin)

    def extend(self, tools: Any) -> Guide:
        """A new guide with these tools behind this one's. Only they are compiled.

        >>> guide.extend([{"name": "get_date"}]).allowed(md.auto("get_*"))
        ('get_time', 'get_date')
        """
        added, taken = read_tools(tools), self._codec.program.fragments
        if len(taken) + len(added) > MAX_TOOLS or any(tool.name in taken for tool in added):
            read_tools(added, behind=self.tools)  # which says what is wrong, but reads the whole catalog
        return changed(self, added)

    def at(self, messages: Any) -> Guide:
        """The guide behind this history: with the tools that it added or loaded, and removed ones masked.

        >>> removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "get_time"}}
        >>> guide.at([{"role": "system", "content": [removal]}]).allowed(md.auto())
        ()
        """
        origin = self._origin or self
        changes = ToolChanges(origin.engine.program)
        history = changes.replay(messages)
        if history != []:
            read_messages(history)  # a change in a message that cannot be read must not pass unseen
        guide = changed(origin, list(changes.defined.values()), changes.masked)
        if guide is not origin:
            guide._origin = origin
        return guide

    def allowed(self, choice: ChoiceLike) -> tuple[str, ...]:
        """The names of the tools that `choice` lets the model call, in the catalog's order.

        >>> guide.allowed(md.specified("get_*"))
        ('get_time',)
        """
        choice = as_choice(choice)
        return self.engine.program_for(choice).allowed(choice)

    def prefill(self, choice: ChoiceLike) -> Prefill:
        """The text that steers a reply with no processor, and whether it alone pins the subset.

        >>> guide.prefill(md.required())
        Prefill(text='<tool_call>\\n', pins=True)
        """
        choice = as_choice(choice)
        return prefill(self.engine.program_for(choice), choice)

    def prompt(self, messages: Any, choice: ChoiceLike = None, **template_options: Any) -> list[int]:
        """The chat template with all tools that are not deferred, and then the prefill of `choice`.

        >>> ids = guide.prompt([{"role": "user", "content": "What time is it?"}], md.required())
        """
        choice, guide = as_choice(choice), self.at(messages)
        guide.allowed(choice)  # a choice that does not fit is refused even where no prefill follows
        opens_turn = template_options.setdefault(
            "add_generation_prompt", not template_options.get("continue_final_message")
        )
        ids = encode_rendered(self._codec, render(self.at([])._codec, messages, **template_options))
        return ids + prefill_ids(guide.engine, choice, ids) if opens_turn else ids

    def processor(
        self, choice: ChoiceLike | _Choices = None, *, finish_within: int | None = None, watch: bool = True
    ) -> Processor:
        """A logits processor for `generate`, for one choice or a list with one for each prompt.

        With `finish_within`, every row ends validly within that many new tokens. The processor's `replies`
        refuse the calls that the mask overruled, unless `watch` is off.

        >>> options = {"logits_processor": [guide.processor(md.required())], "max_new_tokens": 64}
        """
        from maskdecode.models.backends.transformers.processor import Processor

        return Processor(self, choice, finish_within, watch)

    def parse(self, ids_or_text: Any, choice: ChoiceLike = None) -> Reply:
        """The last assistant turn, with each call checked against its tool's whole schema.

        Given the turn's `choice`, it is checked against that too, and an answer becomes `reply.value`.

        >>> guide.parse('<tool_call>{"name": "get_time", "arguments": {}}</tool_call>').calls[0].name
        'get_time'
        """
        choice = None if choice is None else as_choice(choice)
        return parse(self.engine.codec_for(choice), ids_or_text, choice)

    def stream(self, *, after: Any = None, choice: ChoiceLike = None) -> Stream:
        """Parses one turn while it is being written. `after` is the prompt; `choice` is as in `parse`.

        >>> guide.stream().feed(tokenizer.encode("Noon."))
        [{'content': 'Noon.'}]
        """
        return self.engine.stream(None if choice is None else as_choice(choice), after)

    def explain(self, ids_or_text: Any, choice: ChoiceLike = None) -> Explanation | None:
        """None if the mask passes this whole turn. Otherwise where it stops, why, and what may come there.

        >>> guide.explain('<tool_call>{"name": "get_tide", "arguments": {}}</tool_call>').rule
        'catalog'
        """
        return explain(self.engine, ids_or_text, as_choice(choice))

    def matcher(self, choice: ChoiceLike = None, *, after: Any = None) -> Matcher:
        """One sequence at the start of an assistant turn, or behind what the prompt `after` holds of one.

        >>> guide.matcher(md.required()).accept(guide.eos_token_ids[0])
        False
        """
        start = self.engine.start(as_choice(choice))
        return Matcher(self.engine, start, () if after is None else open_turn(self._codec, after))

    def batch(self, choices: Sequence[ChoiceLike], *, device: Any = "cpu", history: int = 1) -> Batch:
        """A sequence for each choice, kept on `device`. Each can be rolled back by `history` tokens.

        >>> logits = np.zeros((2, guide.vocab_size), np.float32)
        >>> guide.batch([md.required(), md.none()]).step(logits)
        """
        return new_batch(self.engine, choices, device, history)


def changed(guide: Guide, tools: Sequence[Tool], masked: Mapping[str, Absence] | None = None) -> Guide:
    """`guide` with these tools, new or in the place of its own, and then with only those `masked`."""
    program, strict = guide.engine.program, guide.engine.strict
    if tools:
        program = with_tools(program, tools)
        unenforced = [gap for tool in tools for gap in program.fragments[tool.name].unenforced]
        report_unenforced(unenforced, strict, _SEE_UNENFORCED)
    if masked is not None and masked != program.masked:
        program = replace(program, masked=dict(masked), linked=program.tables)
    if program is guide.engine.program:
        return guide
    return Guide(guide.engine.codec.under(program), guide.tokenizer, strict)


def require_guide(guide: Any) -> Guide:
    if not isinstance(guide, Guide):
        raise MaskdecodeError(
            f"A {type(guide).__name__} is not a guide. Pass maskdecode.compile(tools, tokenizer)."
        )
    return guide


def _compile_again(
    tools: tuple[Tool, ...],
    tokenizer: Any,
    settings: Settings,
    width: int,
    ends: tuple[int, ...],
    strict: bool,
    masked: Mapping[str, Absence],
    origin: Guide | None,
) -> Guide:
    """Unpickles a guide. Its warnings were given when it was first compiled."""
    program = replace(compile_program(tools, settings), masked=masked)
    codec = Codec(
        program, read_vocabulary(tokenizer), ChatTemplate(tokenizer), width, ends, generation_prompt
    )
    return Guide(codec, tokenizer, strict, origin)
