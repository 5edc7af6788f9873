"""What a served request asks for, read from flat `maskdecode_*` arguments such as HTTP can carry."""

import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import maskdecode as md
from maskdecode.guide import changed

PREFIX = "maskdecode_"
TURN_ID = "turn_id_for_maskdecode"
"""The argument under which a worker keeps what it has watched of a turn, until the front end asks for it."""

CATALOGS = 32
"""Compiled catalogs kept per process, least recently used first out."""

_COMPILE_OPTIONS = ("format", "undeclared_keys", "key_order", "strict", "removed")
_SCHEMA_FIELDS = ("values", "answer")  # JSON text
_CHOICE_FIELDS = ("mode", "names", "exclude", "max_calls", "max_thinking", "steer", *_SCHEMA_FIELDS)


class Catalog(NamedTuple):
    """Hashable, so that requests with the same catalog share one guide."""

    tools: str  # JSON
    options: tuple[tuple[str, str | int], ...]

    def compile(self, tokenizer: Any, **model_options: Any) -> md.Guide:
        tools = _decoded("tools", self.tools, md.ToolError)
        if not isinstance(tools, list | dict):  # nothing that could be taken for a path
            raise md.ToolError(f"{PREFIX}tools holds {tools!r:.40}: send a JSON list of tools.")
        options = dict[str, Any](self.options)
        removed = _decoded("removed", options.pop("removed", "[]"), md.ToolError)
        guide = md.compile(tools, tokenizer, **options, **model_options)
        program = guide.engine.program
        if not isinstance(removed, list) or not all(str(name) in program.fragments for name in removed):
            raise md.ToolError(f"{PREFIX}removed holds {removed!r:.40}: send a JSON list of tools' names.")
        return changed(guide, (), {**program.masked, **dict.fromkeys(map(str, removed), "removed")})


class Request(NamedTuple):
    catalog: Catalog
    choice: md.Choice


class Admitted(dict[str, Any]):
    """Arguments that have been checked against the model's own guide. No client can send one."""

    guide: md.Guide
    choice: md.Choice
    template_options: Mapping[str, Any] | None = None  # given for a turn of a chat, which the server reads
    custom_tools: frozenset[str] = frozenset()  # of a chat completion, which vLLM takes for functions

    @property
    def is_chat_turn(self) -> bool:
        return self.template_options is not None


class Guides:
    """The latest catalogs of one process, compiled for the model that vLLM's `model_config` describes."""

    def __init__(self, model_config: Any) -> None:
        from transformers import AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(
            model_config.tokenizer,
            revision=model_config.tokenizer_revision,
            trust_remote_code=model_config.trust_remote_code,
        )
        self._width = model_config.get_vocab_size()
        # The mask may end a turn only with an id on which vLLM stops.
        configured = model_config.try_get_generation_config().get("eos_token_id")
        ends = [self._tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
        self.end_ids = [end for end in dict.fromkeys(ends) if end is not None]
        self.of = lru_cache(CATALOGS)(self._compile)

    def use_template(self, chat_template: str | None) -> bool:
        """The server's own template decides the format and where a turn begins. Returns whether it is new."""
        if not chat_template or chat_template == self._tokenizer.chat_template:
            return False
        self._tokenizer = deepcopy(self._tokenizer)  # a vocabulary is read once for each object
        self._tokenizer.chat_template = chat_template
        self.of.cache_clear()
        return True

    def prepare(self, request: Request) -> md.Guide:
        """Compiles all that `request` needs, the values and the answer of its choice included."""
        return _fitting(self.of(request.catalog), request.choice)

    def _compile(self, catalog: Catalog) -> md.Guide:
        return catalog.compile(self._tokenizer, vocab_size=self._width, eos_token_ids=self.end_ids)


def read_request(arguments: Mapping[str, Any] | None) -> Request | None:
    """None if the request does not use maskdecode."""
    given = {
        key.removeprefix(PREFIX): value
        for key, value in (arguments or {}).items()
        if isinstance(key, str) and key.startswith(PREFIX)
    }
    if not given:
        return None
    known = ("tools", *_CHOICE_FIELDS, *_COMPILE_OPTIONS)
    if unknown := [key for key in given if key not in known]:
        raise md.MaskdecodeError(
            f"Unknown argument {PREFIX + unknown[0]!r}: use {', '.join(PREFIX + key for key in known)}."
        )
    if not isinstance(given.get("tools"), str):
        raise md.ToolError(f"{PREFIX}tools must be the catalog as JSON text: send json.dumps(tools).")
    options = tuple((key, given[key]) for key in _COMPILE_OPTIONS if key in given)
    for key, value in options:
        if not (value in (0, 1) if key == "strict" else isinstance(value, str)):
            expected = "0 or 1" if key == "strict" else "one string"
            raise md.MaskdecodeError(f"{PREFIX}{key} is {value!r:.40}: send {expected}.")
    fields: dict[str, Any] = {"mode": "auto"} | {key: given[key] for key in _CHOICE_FIELDS if key in given}
    if fields["mode"] == "auto" and fields.get("names") in ([], ()):  # which would allow every tool
        raise md.ChoiceError(
            f'{PREFIX}names is empty. To allow every tool, leave it out; for none, send {PREFIX}mode="none".'
        )
    if fields.get("steer") in (0, 1):  # HTTP's arguments have no booleans
        fields["steer"] = bool(fields["steer"])
    fields |= {key: _decoded(key, given[key], md.ChoiceError) for key in _SCHEMA_FIELDS if key in given}
    return Request(Catalog(given["tools"], options), md.Choice(**fields))


def check_request(request: Request) -> None:
    """Raises what the worker would, but in a front end, which is given no tokenizer."""
    _fitting(_trial_guide(request.catalog), request.choice)


def _fitting(guide: md.Guide, choice: md.Choice) -> md.Guide:
    """The guide's own words for a forced call that cannot be made are advice for Python."""
    if choice.mode in ("required", "specified") and not guide.allowed(replace(choice, mode="auto")):
        raise md.ChoiceError(
            "The tool choice demands a call, but allows no tool that can be called: there is none, or each "
            "is excluded, deferred, removed, or has a schema that no arguments satisfy."
        )
    guide.allowed(choice)
    return guide


def _decoded(key: str, text: Any, error: type[md.MaskdecodeError]) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError) as cause:
        raise error(f"{PREFIX}{key} is not JSON ({cause}): send json.dumps({key}).") from None


@lru_cache(CATALOGS)
def _trial_guide(catalog: Catalog) -> md.Guide:
    return catalog.compile(_byte_tokenizer())


@cache
def _byte_tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
