"""A logits processor for vLLM: `--logits-processors maskdecode.hosts.vllm:ToolCallProcessor`."""

# ruff: noqa: E402
from maskdecode.spec.dependencies import require_installed

require_installed(__name__, "vllm", extra="vllm")

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import torch
from vllm.logger import init_logger
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState

import maskdecode as md
from maskdecode.hosts._request import TURN_ID, Admitted, Catalog, Guides, check_request, read_request
from maskdecode.runtime.batches.devices import mask_device
from maskdecode.runtime.cursor import Cursor, mask_rows
from maskdecode.runtime.drafts.drafter import Drafter
from maskdecode.runtime.watch import OnDevice, StepProbabilities, read
from maskdecode_kernels.machine.layout import NO_TOKEN

__all__ = ["ToolCallProcessor"]

logger = init_logger("vllm.maskdecode")  # vLLM shows only the loggers below its own

ROOM_FOR_TOOLS = 1_024
"""The rows of a batch on a GPU cannot grow. A request that does not fit them is masked from the host."""

UNREAD_STEPS = 4_096
"""The most steps, of all requests together, whose figures wait on the device."""

UNCLAIMED_TURNS = 1_024
"""Kept beside those that are running, should the front end never ask for them."""

BANNED = -1e30
"""Stands for vLLM's own bans under the mask: such a token is drawn only if no other is legal."""

_ROOMY = Catalog(json.dumps([{"name": f"t{number}"} for number in range(ROOM_FOR_TOOLS)]), ())


@dataclass
class _Turn:
    """The request in a slot. Its row of the batch has the slot's number, and stands where `cursor` does."""

    cursor: Cursor
    drafter: Drafter | None
    identity: str | None
    prompt_length: int
    prefill_length: int  # with the output that it had when it was preempted
    is_in_batch: bool
    has_bans: bool


class _Row(NamedTuple):
    """Of the logits."""

    number: int
    slot: int
    length: int  # of the sequence that it scores
    token: int  # the last of that sequence


class ToolCallProcessor(LogitsProcessor):
    """Masks each request that carries `maskdecode_tools` to its own catalog and choice, and watches it."""

    by_device: ClassVar[WeakValueDictionary[torch.device, "ToolCallProcessor"]] = WeakValueDictionary()
    """vLLM gives a speculator no other way here."""

    def __init__(self, vllm_config: Any, req_states: LogitsProcRequestState) -> None:
        if vllm_config.parallel_config.enable_batch_sharded_sampling:
            raise md.MaskdecodeError(
                "Batch-sharded sampling moves a request between ranks, so that none sees all its tokens and "
                "the masks would be wrong. Start vLLM without --enable-batch-sharded-sampling."
            )
        self.guides = Guides(vllm_config.model_config)
        self._requests = req_states
        self._drafts = vllm_config.num_speculative_tokens
        self._arrivals: dict[int, Any] = {}  # slot -> sampling parameters, until the tokens can be read
        self._turns: dict[int, _Turn | None] = {}  # by slot; None for a request that can only end
        self._beginnings: dict[str, Cursor] = {}  # by TURN_ID
        self._unread: list[Cursor] = []
        self._is_rehearsed = False
        self._batch = self._new_batch()
        self.by_device[req_states.device] = self

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        if request := read_request(sampling_params.extra_args):
            if sampling_params.structured_outputs is not None:
                raise md.ChoiceError(
                    "maskdecode cannot share a request with vLLM's structured outputs. Drop response_format, "
                    "a forcing tool_choice, parallel_tool_calls=false and `strict` in the request's tools, "
                    "and set maskdecode_mode and maskdecode_max_calls instead."
                )
            if not isinstance(sampling_params.extra_args, Admitted):
                check_request(request)

    def use_template(self, chat_template: str | None) -> None:
        """For `maskdecode serve`, before its first request. The template may bring another format."""
        if self.guides.use_template(chat_template):
            del self._batch  # the new one takes its memory
            self._batch = self._new_batch()

    def take_watched(self, identity: str, output: list[int]) -> list[StepProbabilities | None] | None:
        """For `maskdecode serve`: a step for each token of a turn, if it was masked here. Only once."""
        if (beginning := self._beginnings.pop(identity, None)) is None:
            return None
        return read([cursor.watched for cursor in beginning.follow(output).path()[:-1]])

    def draft(self, slot: int, length: int, token: int, limit: int) -> list[int]:
        """For `--draft-tokens`: the likely tokens behind a sequence to which a step has added `token`."""
        turn = self._turns.get(slot)
        if turn is None or turn.drafter is None or length <= turn.prefill_length:
            return []
        cursor = _behind(turn, _ancestor(turn, length - 1), length, token)
        try:
            return (
                turn.drafter.draft(cursor.matcher().position, cursor.output, limit).tokens if cursor else []
            )
        except Exception:  # raising here would stop the engine, and a request can do without drafts
            logger.exception("A request gets no more drafts.")
            turn.drafter = None
            return []

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._turns.pop(req_idx, None)  # vLLM does not say when a request leaves
        self._arrivals.pop(req_idx, None)
        if "maskdecode_tools" in (sampling_params.extra_args or {}):
            self._arrivals[req_idx] = sampling_params
        return req_idx in self._arrivals

    def apply_staged_writes(self) -> None:
        while self._arrivals:
            slot, parameters = self._arrivals.popitem()
            try:
                self._turns[slot] = self._admit(slot, parameters)
            except Exception as error:  # raising here would stop the engine for everyone
                self._fail([slot], error)

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        if not self._is_rehearsed:
            self._rehearse(logits)
        if self._turns.keys().isdisjoint(ctx.idx_mapping_np.tolist()):
            return logits
        layout = torch.stack([ctx.expanded_idx_mapping, ctx.pos, ctx.input_ids, ctx.expanded_local_pos])
        by_depth = defaultdict(list)  # a request has one more row for each token of its draft
        for number, (slot, position, token, depth) in enumerate(layout.T.tolist()):
            if slot in self._turns:
                by_depth[depth].append(_Row(number, slot, position + 1, token))
        ending = []
        for rows in by_depth.values():
            try:
                ending += self._mask(logits, rows)
            except Exception as error:  # such as a lack of memory
                self._fail([row.slot for row in rows], error)
                ending += [row.number for row in rows]
        if ending:
            logits[ending] = -torch.inf
            logits[ending, self.guides.end_ids[0]] = 0
        return logits

    def _new_batch(self) -> md.Batch:
        """All that stays on the device. vLLM makes its processors before it measures what memory is left."""
        guide = self.guides.of(_ROOMY)
        device = mask_device(self._requests.device, guide.engine)
        return guide.batch(
            [md.none()] * self._requests.max_num_reqs, device=device, history=max(self._drafts, 1)
        )

    def _rehearse(self, logits: torch.Tensor) -> None:
        """On a GPU the first call is vLLM's profiling run, which so counts the copies that a step makes."""
        self._is_rehearsed = True
        scores = logits[: len(self._batch)].clone()
        self._batch.step_and_watch(scores, None, torch.empty_like(scores), list(range(len(scores))))

    def _admit(self, slot: int, parameters: Any) -> _Turn:
        """Places a new request, or one that was preempted and returns with output."""
        request = read_request(parameters.extra_args)
        assert request
        prompt_length = int(self._requests.prompt_len.np[slot])
        ids = self._requests.all_token_ids.gpu[slot, : self._requests.prefill_len.np[slot]].tolist()
        prompt, output = ids[:prompt_length], ids[prompt_length:]
        guide, identity = self.guides.of(request.catalog), parameters.extra_args.get(TURN_ID)
        beginning = self._beginnings.get(identity) if output else None
        beginning = beginning or Cursor.begin(guide.engine, request.choice, prompt)
        cursor = beginning.accept(output)
        try:
            self._batch.reset(slot, request.choice, after=prompt, output=output, guide=guide)
            is_in_batch = True
        except (md.LimitError, md.MaskError, torch.OutOfMemoryError):  # too wide, or in another format
            is_in_batch = False
        if identity and not output:
            self._beginnings[identity] = beginning
            if len(self._beginnings) > len(self._batch) + UNCLAIMED_TURNS:
                del self._beginnings[next(iter(self._beginnings))]
        has_bans = any((parameters.min_tokens, parameters.bad_words, parameters.allowed_token_ids))
        prefill = cursor.rules.prefill
        context = prompt[: len(prompt) - len(prefill)]
        drafter = Drafter(guide.engine, prefill, context) if self._drafts else None
        return _Turn(cursor, drafter, identity, prompt_length, len(ids), is_in_batch, has_bans)

    def _fail(self, slots: list[int], error: Exception) -> None:
        """The front end then finds nothing watched, and answers with an error."""
        is_unforeseen = not isinstance(error, md.MaskdecodeError)
        logger.error(
            "Ending %d requests that cannot be masked: %s", len(slots), error, exc_info=is_unforeseen
        )
        for slot in slots:
            if (turn := self._turns.get(slot)) and turn.identity:
                self._beginnings.pop(turn.identity, None)
            self._turns[slot] = None

    def _mask(self, logits: torch.Tensor, rows: list[_Row]) -> list[int]:
        """At most one row of each request. Returns the numbers of those in which only the end is left."""
        ending, undone = [], [0] * len(self._batch)
        groups: dict[bool, list[tuple[_Row, _Turn]]] = defaultdict(list)
        for row in rows:
            if (turn := self._turns[row.slot]) is None:
                ending.append(row.number)
            elif row.length == turn.prefill_length:
                groups[turn.is_in_batch].append((row._replace(token=NO_TOKEN), turn))
            elif row.length > turn.prefill_length:  # else a chunk of the prefill, whose scores nobody reads
                before = _ancestor(turn, row.length - 1)
                undone[row.slot] = turn.cursor.length - before.length if turn.is_in_batch else 0
                onward = _behind(turn, before, row.length, row.token)
                turn.cursor = onward or before
                if onward:
                    groups[turn.is_in_batch].append((row, turn))
                else:
                    ending.append(row.number)
        if any(undone):
            self._batch.rollback(undone)
        for group in groups.values():
            self._mask_group(logits, *zip(*group, strict=True))
        return ending

    def _mask_group(self, logits: torch.Tensor, rows: tuple[_Row, ...], turns: tuple[_Turn, ...]) -> None:
        numbers, cursors = [row.number for row in rows], [turn.cursor for turn in turns]
        scores = logits[numbers]
        if any(turn.has_bans for turn in turns):
            scores.clamp_(min=BANNED)
        if turns[0].is_in_batch:
            masked = torch.empty_like(scores)
            tokens, slots = [row.token for row in rows], [row.slot for row in rows]
            steps = self._batch.step_and_watch(scores, tokens, masked, slots)
            for place, cursor in enumerate(cursors):
                cursor.observe(steps[place], scores, masked, place)
        else:
            masked = mask_rows(cursors, scores)
        logits[numbers] = masked
        self._limit_unread(cursors)

    def _limit_unread(self, cursors: list[Cursor]) -> None:
        self._unread += [cursor for cursor in cursors if isinstance(cursor.watched, OnDevice)]
        if len(self._unread) > UNREAD_STEPS:
            steps = read([cursor.watched for cursor in self._unread])
            for cursor, step in zip(self._unread, steps, strict=True):
                cursor.watched = step
            self._unread.clear()


def _ancestor(turn: _Turn, length: int) -> Cursor:
    """Back past the drafts that were rejected, to a sequence of at most this length."""
    cursor = turn.cursor
    while cursor.before and turn.prompt_length + cursor.length > length:
        cursor = cursor.before
    return cursor


def _behind(turn: _Turn, before: Cursor, length: int, token: int) -> Cursor | None:
    """None if that sequence holds an end token or a masked one, such as the padding of a draft."""
    if turn.prompt_length + before.length + 1 != length:
        return None
    onward = before.after(token)
    return onward if onward.is_legal and not onward.finished else None
