"""Stands around the engine's `generate`, which all of vLLM's APIs call. A turn may take several requests."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from copy import copy
from dataclasses import replace
from typing import Any
from uuid import uuid4

from vllm.exceptions import GenerationError
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.utils.async_utils import merge_async_iterators

from maskdecode.hosts._request import PREFIX, TURN_ID, Admitted, read_request
from maskdecode.hosts._vllm_server import metrics
from maskdecode.hosts._vllm_server.attempts import InvalidTurn, take_turn
from maskdecode.hosts._vllm_server.parser import ReadText
from maskdecode.hosts._vllm_server.relay import Ending, Piece
from maskdecode.hosts._vllm_server.report import Exchange, Report, current_exchange
from maskdecode.hosts._vllm_server.workers import Workers
from maskdecode.runtime.cursor import Cursor
from maskdecode.runtime.watch import StepProbabilities

_FOR_A_REWRITE = ("logprobs", "stop", "stop_token_ids", "bad_words", "allowed_token_ids", "logit_bias")
_FOR_THE_FIRST_PROMPT = ("kv_transfer_params", "ec_transfer_params")


class Generation:
    def __init__(self, engine: Any, workers: Workers) -> None:
        self.generate, self.workers, self.window = engine.generate, workers, engine.model_config.max_model_len

    def __call__(
        self, prompt: Any, sampling_params: Any, request_id: str, **options: Any
    ) -> AsyncIterator[Any]:
        admitted = sampling_params.extra_args
        if isinstance(admitted, Admitted):  # the mask enforces these
            sampling_params.structured_outputs = sampling_params.thinking_token_budget = None
        if not isinstance(admitted, Admitted) or not admitted.is_chat_turn:
            outputs: AsyncIterator[Any] = self.generate(prompt, sampling_params, request_id, **options)
            return outputs
        exchange = current_exchange.get(None) or Exchange()
        samples = [
            _Sample(self, index, prompt, sampling_params, request_id, options)
            for index in range(sampling_params.n)
        ]
        exchange.custom_tools = admitted.custom_tools
        exchange.reports += [sample.report for sample in samples]
        return _merged(samples, exchange)


async def _merged(samples: Sequence["_Sample"], exchange: Exchange) -> AsyncIterator[Any]:
    """As vLLM gives the outputs of `n` samples: each delta when it comes, or else all in one at the end."""
    finished = []
    try:
        async with aclosing(merge_async_iterators(*(sample.outputs() for sample in samples))) as outputs:
            async for _, output in outputs:
                finished += [each for each in output.outputs if each.finished()]
                output.finished = len(finished) == len(samples)
                if samples[0].streams:
                    yield output
    except InvalidTurn as error:
        exchange.fault, exchange.is_final = str(error), True
        raise GenerationError(str(error)) from None
    except GenerationError as error:
        exchange.fault = str(error)
        raise
    if not samples[0].streams:
        output.outputs = sorted(finished, key=lambda each: each.index)
        yield output


class _Sample:
    """A `ServedModel`. All the tokens that it draws are passed on, so that vLLM counts them in the usage."""

    def __init__(
        self, generation: Generation, index: int, prompt: Any, params: Any, request_id: str, options: Any
    ) -> None:
        self.report, self.streams = Report(), params.output_kind == RequestOutputKind.DELTA
        self._generation, self._index, self._prompt = generation, index, prompt
        self._params, self._request_id, self._options = copy(params), request_id, dict(options)
        self._params.n = 1
        if params.n > 1:
            self._request_id = f"{index}_{request_id}"
        if params.seed is not None:
            self._params.seed += index
        self._first: Any = None  # the latest output of the first attempt, whose prompt is the client's
        self._last: Any = None  # the latest completion of an attempt
        self._unsent: list[Any] = []  # completions
        self._drawn = 0
        self._steps: Sequence[StepProbabilities] = ()

    async def outputs(self) -> AsyncGenerator[Any, None]:
        params, prompt = self._params, self._prompt["prompt_token_ids"]
        ends = params.extra_args.guide.eos_token_ids
        stop_ids = set(params.stop_token_ids or ()).difference(ends)
        ending = Ending(params.stop or (), stop_ids, params.include_stop_str_in_output)
        rest = Piece()
        turn = take_turn(self, params.extra_args, list(prompt), ending, self.streams, self.report)
        try:
            async with aclosing(turn) as pieces:
                async for piece in pieces:
                    if self.streams:
                        yield self._output(piece, is_last=False)
                    else:
                        rest = piece
        finally:
            metrics.count_turn(self._request_id, self.report)
        yield self._output(rest, is_last=True)

    def room(self, length: int) -> int:
        return int(min(self._params.max_tokens - self._drawn, self._generation.window - length))

    def watched(self) -> Sequence[StepProbabilities]:
        return self._steps

    async def write(
        self, prompt: list[int], cursor: Cursor, *, is_rewrite: bool
    ) -> AsyncGenerator[list[int], None]:
        sequence, workers, identity = prompt + cursor.output, self._generation.workers, uuid4().hex
        arguments = self._arguments()
        if is_rewrite:
            arguments = await self._under_rules_of(cursor, arguments)
        arguments[TURN_ID] = identity
        params = self._greedy() if is_rewrite else copy(self._params)
        params.extra_args, params.max_tokens = arguments, self.room(len(sequence))
        written: list[int] = []
        try:
            async with aclosing(self._request(sequence, params)) as outputs:
                async for output in outputs:
                    (completion,) = output.outputs
                    if not is_rewrite:
                        self._last = completion
                        self._first = output if self.report.attempts == 1 else self._first
                    written += completion.token_ids
                    yield list(completion.token_ids)
        except BaseException:
            workers.forget(identity)
            raise
        self._steps, replica = await workers.watched(identity, written)
        if replica is not None:  # it has the prefix in its cache
            self._options["data_parallel_rank"] = replica

    async def favourite(self, sequence: list[int]) -> int:
        params = self._greedy()
        params.max_tokens = 1
        params.extra_args = {
            key: item for key, item in self._arguments().items() if not key.startswith(PREFIX)
        }
        if self.room(len(sequence)) < 1:
            return int(self._params.extra_args.guide.eos_token_ids[0])
        outputs = [output async for output in self._request(sequence, params)]
        return int(outputs[-1].outputs[0].token_ids[0])

    def _arguments(self) -> Admitted:
        left_out = _FOR_THE_FIRST_PROMPT if self._first else ()
        return Admitted({key: item for key, item in self._params.extra_args.items() if key not in left_out})

    async def _under_rules_of(self, cursor: Cursor, arguments: Admitted) -> Admitted:
        choice = cursor.rules.choice
        tools = [
            {"name": tool.name, "parameters": tool.parameters} for tool in cursor.rules.engine.program.tools
        ]
        rules = {
            "tools": json.dumps(tools),
            "format": arguments.get(PREFIX + "format"),
            "max_calls": choice.max_calls,
            "max_thinking": choice.max_thinking,
        }
        changed = Admitted({key: item for key, item in arguments.items() if not key.startswith(PREFIX)})
        changed |= {PREFIX + key: item for key, item in rules.items() if item is not None}
        if asked := read_request(changed):
            await self._generation.workers.compile(changed, asked)
        return changed

    def _greedy(self) -> Any:
        kept = {name: getattr(self._params, name) for name in _FOR_A_REWRITE}
        return SamplingParams(temperature=0, output_kind=RequestOutputKind.FINAL_ONLY, **kept)

    async def _request(self, sequence: list[int], params: Any) -> AsyncGenerator[Any, None]:
        prompt = self._prompt
        if self._first:  # what was appended moves no medium
            prompt = {key: item for key, item in prompt.items() if key != "prompt"}
            prompt["prompt_token_ids"] = sequence
        outputs = self._generation.generate(prompt, params, self._request_id, **self._options)
        async with aclosing(outputs):
            async for output in outputs:
                (completion,) = output.outputs
                if completion.finish_reason == "error":
                    raise GenerationError
                self._unsent.append(completion)
                self._drawn += len(completion.token_ids)
                yield output

    def _output(self, piece: Piece, *, is_last: bool) -> Any:
        unsent, self._unsent = self._unsent, []
        tokens = [token for each in unsent for token in each.token_ids]
        logprobs = [place for each in unsent for place in each.logprobs or ()]
        completion = replace(
            self._last,
            index=self._index,
            text=ReadText.of(piece),
            token_ids=tokens,
            logprobs=None if self._last.logprobs is None else logprobs,
        )
        if not is_last:
            completion.finish_reason = completion.stop_reason = None
        output = copy(self._first)
        output.outputs = [completion]
        return output
