"""transformers' continuous batching, with a catalog and a choice for each request.

transformers has no argument for a processor of one's own, so this file adds one to the manager's list.
"""

# ruff: noqa: E402
from maskdecode.spec.dependencies import require_installed

require_installed(__name__, "torch", "transformers")

import copy
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor

import maskdecode as md
from maskdecode.guide import require_guide
from maskdecode.runtime.cursor import Cursor, mask_rows
from maskdecode.runtime.scores import check_width
from maskdecode.spec.checks import token_ids
from maskdecode.spec.choice import ChoiceLike

__all__ = ["MaskedManager"]

_KEYWORD = "maskdecode"
_RUNS_AHEAD = ("use_async_batching", "use_cuda_graph")
"""With these a step is prepared before the last token is known, or replayed without calling any Python."""


class _Progress(NamedTuple):
    """A request carries this, and transformers copies it when the request is forked or preempted."""

    prompt_length: int
    cursor: Cursor


class MaskedManager(ContinuousBatchingManager):
    """What `model.init_continuous_batching` returns, but `add_request` also takes a guide and a choice.

    manager = MaskedManager(model)
    manager.start()
    """

    def __init__(
        self,
        model: Any,
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
    ) -> None:
        batching = copy.copy(continuous_batching_config or ContinuousBatchingConfig())
        for name in _RUNS_AHEAD:
            if np.any(getattr(batching, name)):
                raise md.MaskdecodeError(f"A mask needs each token before the next step. Set {name}=False.")
            setattr(batching, name, False)
        super().__init__(model, generation_config or model.generation_config, batching)
        if self.distributed_helper.tp_size > 1:
            raise md.MaskdecodeError(
                "A mask cannot be sent to other ranks. For tensor parallelism, use vLLM."
            )
        self._width = model.config.get_text_config().vocab_size

        chain = self.logit_processor
        names = [type(processor).__name__ for processor in chain.logits_processor]
        # As in `generate`: behind the bans, and before temperature and truncation.
        place = next((index for index, name in enumerate(names) if name.endswith("Warper")), len(names))
        chain.logits_processor.insert(place, _RequestMasks())
        chain.supported_keys[_KEYWORD] = _Progress
        chain.tensors_required += 1
        chain.do_processing = True

    def add_request(
        self,
        input_ids: Sequence[int],
        *arguments: Any,
        guide: md.Guide | None = None,
        choice: ChoiceLike = None,
        finish_within: int | None = None,
        watch: bool = True,
        **options: Any,
    ) -> str | None:
        """Without a guide, the request is not masked. A choice that does not fit raises here.

        `finish_within` and `watch` are those of `guide.processor`.

        manager.add_request(guide.prompt(messages, choice), guide=guide, choice=choice)
        """
        prompt = token_ids("A prompt", input_ids, self._width)
        if guide is not None:
            engine = require_guide(guide).engine
            check_width(self._width, guide.vocab_size)
            cursor = Cursor.begin(engine, md.as_choice(choice), prompt, budget=finish_within, watch=watch)
            options[_KEYWORD] = _Progress(len(prompt), cursor)
            options["eos_token_id"] = list(guide.eos_token_ids)
        elif choice is not None or finish_within is not None:
            raise md.ChoiceError("A choice or a budget needs its guide. Pass guide= as well.")
        return super().add_request(prompt, *arguments, **options)

    def replies(self, results: Iterable[Any]) -> list[md.Reply]:
        """The turn of each result of a masked request. A call that the mask overruled is in `refused`.

        (reply,) = manager.replies([manager.get_result()])
        """
        replies = []
        for result in results:
            if (cursor := getattr(result, _KEYWORD, None)) is None:
                raise md.MaskError(
                    f"{result!r:.60} is not the result of a request that was decoded with a guide."
                )
            replies.append(cursor.path()[0].end_of(result.generated_tokens).verdict().with_refusals())
        return replies


class _RequestMasks(ContinuousBatchingLogitsProcessor):
    supported_kwargs: ClassVar = {_KEYWORD: _Progress}  # type: ignore[misc]
    ignored_kwargs = ()

    def __init__(self) -> None:
        self._cursors: dict[int, Cursor] = {}  # by row

    def fill_defaults(self, int32_tensor: torch.Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> torch.Tensor:
        self._cursors = {}
        for row, request in enumerate(requests_with_new_token):
            if _KEYWORD in request.state.logit_processor_kwargs:
                self._cursors[row] = _caught_up(request.state)
        return torch.zeros(len(requests_with_new_token), dtype=torch.int32)  # one number a row is too few

    @torch.compiler.disable
    def __call__(self, scores: torch.Tensor, tensor_arg: torch.Tensor) -> torch.Tensor:
        if rows := list(self._cursors):
            scores[rows] = mask_rows(list(self._cursors.values()), scores[rows])
        return scores


def _caught_up(state: Any) -> Cursor:
    prompt_length, cursor = state.logit_processor_kwargs[_KEYWORD]
    # A preempted request returns with its output joined to its prompt.
    output = state.initial_tokens[prompt_length:] + state.generated_tokens
    onward: Cursor = cursor.accept(output[cursor.length :])
    state.logit_processor_kwargs[_KEYWORD] = _Progress(prompt_length, onward)
    state.to_generation_output = partial(_result_with_cursor, state)
    return onward


def _result_with_cursor(state: Any) -> Any:
    """So that what was measured lives as long as the result does, and no longer."""
    result = type(state).to_generation_output(state)
    setattr(result, _KEYWORD, state.logit_processor_kwargs[_KEYWORD].cursor)
    return result
