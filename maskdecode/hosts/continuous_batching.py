"""transformers' continuous batching, with a catalog and a choice for each request.

transformers has no argument for a processor of one's own, so this file adds one to the manager's list.
"""

# ruff: noqa: E402
from maskdecode.spec.dependencies import require_installed

require_installed(__name__, "torch", "transformers")

import copy
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.cb_logits_processors import ContinuousBatchingLogitsProcessor

import maskdecode as md
from maskdecode.hosts._follower import Follower
from maskdecode.spec.checks import token_ids

__all__ = ["MaskedManager"]

_KEYWORD = "maskdecode"
_RUNS_AHEAD = ("use_async_batching", "use_cuda_graph")
"""With these a step is prepared before the last token is known, or replayed without calling any Python."""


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
        chain.logits_processor.insert(place, _RequestMasks(self._width))
        chain.supported_keys[_KEYWORD] = Follower
        chain.tensors_required += 1
        chain.do_processing = True

    def add_request(
        self,
        input_ids: Sequence[int],
        *arguments: Any,
        guide: md.Guide | None = None,
        choice: Any = None,
        **options: Any,
    ) -> str | None:
        """Without a guide, the request is not masked. A choice that does not fit raises here.

        manager.add_request(guide.prompt(messages, choice), guide=guide, choice=choice)
        """
        prompt = token_ids("A prompt", input_ids, self._width)
        if guide is not None:
            options[_KEYWORD] = follower = Follower(guide, choice, prompt)
            follower.require_width(self._width)
            options["eos_token_id"] = list(guide.eos_token_ids)
        elif choice is not None:
            raise md.ChoiceError("A choice needs its guide. Pass guide= as well.")
        return super().add_request(prompt, *arguments, **options)


class _RequestMasks(ContinuousBatchingLogitsProcessor):
    """A request carries its `Follower`, which transformers copies with it when it is forked or preempted."""

    supported_kwargs: ClassVar = {_KEYWORD: Follower}  # type: ignore[misc]
    ignored_kwargs = ()

    def __init__(self, width: int) -> None:
        self._width = width
        self._bitmasks: dict[int, np.ndarray] = {}  # by row

    def fill_defaults(self, int32_tensor: torch.Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> torch.Tensor:
        self._bitmasks = {}
        for row, request in enumerate(requests_with_new_token):
            state = request.state
            if follower := state.logit_processor_kwargs.get(_KEYWORD):
                # A preempted request returns with its output joined to its prompt.
                output = state.initial_tokens[follower.prompt_length :] + state.generated_tokens
                self._bitmasks[row] = follower.bitmask(output, self._width)
        return torch.zeros(len(requests_with_new_token), dtype=torch.int32)  # one number a row is too few

    @torch.compiler.disable
    def __call__(self, scores: torch.Tensor, tensor_arg: torch.Tensor) -> torch.Tensor:
        if not self._bitmasks:
            return scores
        bitmask = np.full((len(scores), (self._width + 31) // 32), -1, np.int32)
        bitmask[list(self._bitmasks)] = list(self._bitmasks.values())
        md.apply_mask(scores, bitmask)
        if (banned := scores.amax(-1).isneginf()).any():
            warnings.warn(
                "The generation config banned every legal token, so its ban was ignored.",
                md.MaskdecodeWarning,
                stacklevel=1,
            )
            scores[banned] = 0
            md.apply_mask(scores, bitmask)
        return scores
