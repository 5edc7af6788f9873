"""Our processor inside vLLM's real loader, request state and sampler, on the CPU."""

import vllm.v1.worker.cpu.shm  # noqa: F401  # isort: skip  (it must patch torch before the rest loads)

import asyncio
import json
import random
import runpy
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support.hosts import TOOLS, finite, legal_after, random_llama
from vllm.config import ModelConfig, ParallelConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.tokenizers.deepseek_v32_encoding import encode_messages
from vllm.v1.worker.gpu.sample import logits_processor as loader
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

import maskdecode as md
from maskdecode.hosts._request import CATALOGS, TURN_ID, read_request
from maskdecode.hosts._vllm_server import workers
from maskdecode.hosts._vllm_server.probes import probe
from maskdecode.hosts._vllm_server.worker import Extension
from maskdecode.runtime.batches.cpu_batch import CpuBatch

NAME = "maskdecode.hosts.vllm:ToolCallProcessor"
CPU = torch.device("cpu")
OTHER_TOOLS = [{"name": "user", "parameters": {"properties": {"on": {"type": "boolean"}}}}]
validate = loader.build_custom_logits_processors_params_validator([NAME])


def arguments(tools, *names):
    return {
        "maskdecode_tools": json.dumps(tools),
        "maskdecode_mode": "specified" if names else "required",
        "maskdecode_names": list(names),
        "maskdecode_max_calls": 1,
        "maskdecode_max_thinking": 0,
    }


class Request:
    def __init__(self, tokenizer, tools=None, *names, turn=""):
        text = f"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{turn}"
        self.prompt, self.output = tokenizer.encode(text), []
        self.guide = tools and md.compile(tools, tokenizer, eos_token_ids=[tokenizer.eos_token_id])
        self.choice = md.Choice("specified" if names else "required", names, (), 1, 0)
        self.params = SamplingParams(extra_args=tools and arguments(tools, *names))

    @property
    def ids(self):
        return self.prompt + self.output

    @property
    def finished(self):
        return bool(self.output) and self.output[-1] in self.guide.eos_token_ids

    def legal(self, *drafts):
        return legal_after(self.guide, self.choice, self.prompt, [*self.output, *drafts])

    def called(self):
        (call,) = self.guide.parse(self.ids).calls
        assert self.finished and not call.errors
        return call.name


class Worker:
    """Drives the sampler in the order in which vLLM's model runner does, with random logits for a model."""

    def __init__(self, folder, slots, drafts=0, **parallel):
        model = ModelConfig(str(folder), dtype="float32", max_model_len=256, logits_processors=[NAME])
        # The fields that the sampler and the processor read. A whole VllmConfig would set up an engine.
        config = SimpleNamespace(
            model_config=model,
            parallel_config=ParallelConfig(**parallel),
            num_speculative_tokens=drafts,
            reasoning_config=None,
            speculative_config=None,
        )
        self.width = model.get_vocab_size()
        self.states = RequestState(slots, 256, 256, drafts, self.width, CPU)
        processors = loader.build_custom_logits_processors(
            config, self.states, False, model.logits_processors
        )
        (self.processor,) = processors
        self.sampler = Sampler(
            config, slots, self.width, CPU, self.states, custom_logits_processors=processors
        )
        torch.manual_seed(0)

    def admit(self, *requests):
        for request in requests:
            validate(request.params)
            self.states.add_request(str(id(request)), len(request.prompt), request.ids, 0, 128)
            request.slot = self.states.req_id_to_index[str(id(request))]
            self.sampler.add_request(request.slot, request.params)
        self.states.apply_staged_writes()
        self.sampler.apply_staged_writes()

    def remove(self, request):
        self.states.remove_request(str(id(request)))

    def sample(self, requests, drafts=None, unread=0):
        """One row per request and draft position. `unread` prefill tokens are left for a later chunk."""
        rows = [
            (request.slot, len(request.ids) - 1 - unread + depth, token, depth)
            for request, draft in zip(requests, drafts or [[]] * len(requests), strict=True)
            for depth, token in enumerate([request.ids[-1 - unread], *draft])
        ]
        slot, position, token, depth = torch.tensor(rows).T.contiguous()
        slots = np.array([request.slot for request in requests])
        lengths = np.array([len(request.ids) for request in requests])
        logits = torch.randn(len(rows), self.width)
        tokens, masked = self.sampler.sample(
            logits, slot, torch.from_numpy(slots), slots, position, token.int(), depth.int(), lengths
        )
        return tokens.tolist(), [finite(row) for row in masked]

    def step(self, requests):
        for request, token, mask in zip(requests, *self.sample(requests), strict=True):
            assert mask == (request.legal() if request.guide else set(range(self.width)))
            request.output.append(token)

    def finish(self, requests, beside=()):
        rng = random.Random(0)
        while running := [request for request in requests if not request.finished]:
            scheduled = rng.sample([*running, *beside], rng.randint(1, len(running) + len(beside)))
            self.step(scheduled)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_tokenizer):
    folder = tmp_path_factory.mktemp("model")
    tiny_tokenizer.save_pretrained(folder)
    random_llama(tiny_tokenizer).save_pretrained(folder)
    return folder


def test_catalogs_choices_and_plain_requests_share_a_batch(folder, tiny_tokenizer):
    worker, plain = Worker(folder, 4), Request(tiny_tokenizer)
    requests = [
        Request(tiny_tokenizer, TOOLS, "browser_open", turn="<tool_call>\n"),
        Request(tiny_tokenizer, TOOLS, "get_*"),
        Request(tiny_tokenizer, OTHER_TOOLS),
    ]
    worker.admit(plain, *requests)
    worker.finish(requests, beside=[plain])
    assert [request.called() for request in requests] == ["browser_open", "get_file", "user"]


def test_a_recycled_slot_keeps_nothing(folder, tiny_tokenizer):
    worker, neighbour = Worker(folder, 2), Request(tiny_tokenizer, TOOLS)
    worker.admit(neighbour)
    for catalog in [(TOOLS, "get_file"), (TOOLS, "browser_*"), (), (OTHER_TOOLS,)]:
        request = Request(tiny_tokenizer, *catalog, turn='<tool_call>\n{"name": "')
        worker.admit(request)
        for _ in range(3):
            worker.step([request, neighbour])
        worker.remove(request)
        assert request.slot == 0


def test_preemption_and_chunked_prefill(folder, tiny_tokenizer):
    worker, request = Worker(folder, 2), Request(tiny_tokenizer, TOOLS, "get_file")
    worker.admit(request)
    for _ in range(12):
        worker.step([request])
    worker.remove(request)
    worker.admit(Request(tiny_tokenizer, TOOLS, "browser_open"), request)
    for unread in (20, 5, 1):
        worker.sample([request], unread=unread)
    worker.finish([request])
    assert request.called() == "get_file"


def test_draft_rows(folder, tiny_tokenizer):
    worker, rng = Worker(folder, 4, drafts=3), random.Random(0)
    requests = [Request(tiny_tokenizer, *each) for each in [(TOOLS,), (TOOLS, "get_file"), (OTHER_TOOLS,)]]
    worker.admit(*requests)
    while running := [request for request in requests if not request.finished]:
        rng.shuffle(running)
        drafts = [[] for _ in running]
        for request, draft in zip(running, drafts, strict=True):
            for _ in range(rng.randint(0, 3)):
                draft.append(rng.choice(sorted(request.legal(*draft))) if rng.random() < 0.7 else 7)
        rows = zip(*worker.sample(running, drafts), strict=True)
        for request, draft in zip(running, drafts, strict=True):
            tokens, masks = zip(*(next(rows) for _ in range(len(draft) + 1)), strict=True)
            assert list(masks) == [request.legal(*draft[:depth]) for depth in range(len(draft) + 1)]
            for proposed, sampled, mask in zip([*draft, None], tokens, masks, strict=True):
                accepted = proposed in mask and rng.random() < 0.8
                request.output.append(proposed if accepted else sampled)
                if not accepted or request.finished:
                    break
    assert [request.called() for request in requests][1:] == ["get_file", "user"]


def test_the_drafters_tokens_are_legal_behind_what_was_accepted(folder, tiny_tokenizer):
    worker, request, draft, held = (
        Worker(folder, 2, drafts=4),
        Request(tiny_tokenizer, TOOLS, "get_file"),
        [],
        0,
    )
    worker.admit(request)
    while not request.finished:
        tokens, masks = worker.sample([request], [draft])
        assert all(token in mask for token, mask in zip(draft, masks, strict=False))
        kept = len(draft) // 2
        request.output += [*draft[:kept], tokens[kept]]
        held += kept
        draft = worker.processor.draft(request.slot, len(request.ids), request.output[-1], 4)
    assert request.called() == "get_file" and held > len(request.output) // 3 and not draft


def test_a_renderer_that_writes_another_format_stops_the_start(folder, tiny_tokenizer):
    async def as_deepseek(request, messages, tools):
        text = encode_messages(
            [{"role": "system", "content": "", "tools": tools}, *messages], thinking_mode="chat"
        )
        return None, [{"prompt_token_ids": tiny_tokenizer.encode(text)}]

    async def as_the_template(request, messages, tools):
        return None, [{"prompt_token_ids": md.compile(tools, tiny_tokenizer).prompt(messages)}]

    def start(render):
        renderer = SimpleNamespace(preprocess_chat=render, renderer=SimpleNamespace(tokenizer=tiny_tokenizer))
        return asyncio.run(probe(renderer, Worker(folder, 1).processor.guides))

    assert start(as_the_template).shows_tools
    with pytest.raises(md.TokenizerError, match=r"'hermes' format.*--tokenizer-mode"):
        start(as_deepseek)


def test_a_worker_that_never_answers_or_never_finishes_fails_the_request(folder, monkeypatch):
    async def silent(*_):
        await asyncio.Event().wait()

    async def unfinished(*_):
        return [[True, True], [True, False]]

    monkeypatch.setattr(workers, "PATIENCE", 0.05)
    monkeypatch.setattr(workers, "SLOW", -1)
    model = ModelConfig(str(folder), dtype="float32", max_model_len=256)
    for ask, cause in [(silent, "did not answer"), (unfinished, "did not compile")]:
        engine = SimpleNamespace(model_config=model, engine_core=SimpleNamespace(call_utility_all_async=ask))
        with pytest.raises(GenerationError, match=cause):
            asyncio.run(workers.Workers(engine).compile(arguments(TOOLS), read_request(arguments(TOOLS))))


def test_a_ban_holds_unless_it_leaves_no_legal_token(folder, tiny_tokenizer):
    worker, plain = Worker(folder, 2), Request(tiny_tokenizer)
    request = Request(tiny_tokenizer, OTHER_TOOLS, turn='<tool_call>\n{"name": "user", "arguments": {"on": ')
    plain.params.allowed_token_ids = request.params.allowed_token_ids = tiny_tokenizer.encode("f")
    worker.admit(plain, request)
    while not request.finished:
        (token, _), (_, mask) = worker.sample([request, plain])
        assert token in request.legal() and mask == set(plain.params.allowed_token_ids)
        request.output.append(token)
    assert request.guide.parse(request.ids).calls[0].arguments == {"on": False}


@pytest.mark.parametrize("obstacle", [md.LimitError("as on a GPU"), torch.OutOfMemoryError()])
def test_a_request_that_the_batch_cannot_take_is_masked_from_the_host(
    folder, tiny_tokenizer, monkeypatch, obstacle
):
    worker, requests = Worker(folder, 4), [Request(tiny_tokenizer, each) for each in (TOOLS, OTHER_TOOLS)]
    worker.admit(requests[0])
    monkeypatch.setattr(worker.processor._batch, "reset", Mock(side_effect=obstacle))
    worker.admit(requests[1])
    worker.finish(requests)
    assert requests[1].called() == "user"


def test_no_request_builds_a_batch_and_what_is_kept_of_them_is_bounded(folder, tiny_tokenizer, monkeypatch):
    worker = Worker(folder, 2)
    records = worker.processor._batch._records
    monkeypatch.setattr(md.Batch, "__init__", Mock(side_effect=AssertionError))
    monkeypatch.setattr("maskdecode.hosts.vllm.UNCLAIMED_TURNS", 3)
    for number in range(CATALOGS + 4):
        request = Request(tiny_tokenizer, [{"name": f"tool{number}"}])
        request.params.extra_args[TURN_ID] = str(number)
        worker.admit(request)
        assert worker.processor._turns[request.slot].is_in_batch
        worker.remove(request)
    assert worker.processor._batch._records is records
    assert worker.processor.guides.of.cache_info().currsize == CATALOGS
    assert len(worker.processor._beginnings) == 2 + 3


def test_running_out_of_memory_in_a_step_fails_its_requests_and_no_later_one(
    folder, tiny_tokenizer, monkeypatch
):
    worker, request, plain = Worker(folder, 3), Request(tiny_tokenizer, TOOLS), Request(tiny_tokenizer)
    request.params.extra_args[TURN_ID] = "a"
    worker.admit(request, plain)
    worker.step([request])
    with monkeypatch.context() as patch:
        patch.setattr(worker.processor._batch, "step_and_watch", Mock(side_effect=torch.OutOfMemoryError))
        assert worker.sample([request, plain])[1] == [{tiny_tokenizer.eos_token_id}, set(range(worker.width))]
    assert worker.processor.take_watched("a", request.output) is None
    worker.admit(later := Request(tiny_tokenizer, TOOLS))
    worker.step([later])


def test_what_was_watched_outlasts_preemption_and_the_slot(folder, tiny_tokenizer, monkeypatch):
    """With the figures where a GPU has them, and brought over whenever five wait."""
    monkeypatch.setattr(CpuBatch, "step_and_watch", md.Batch.step_and_watch)
    monkeypatch.setattr("maskdecode.hosts.vllm.UNREAD_STEPS", 4)
    worker, request = Worker(folder, 1), Request(tiny_tokenizer, TOOLS, "get_file")
    request.params.extra_args[TURN_ID] = "a"
    for _ in range(2):
        worker.admit(request)
        for _ in range(6):
            worker.step([request])
        worker.remove(request)
    worker.admit(Request(tiny_tokenizer, OTHER_TOOLS))
    assert len(worker.processor._unread) == 2
    steps = worker.processor.take_watched("a", request.output)
    assert len(steps) == 12 and all(step.rivals for step in steps)
    assert worker.processor.take_watched("a", request.output) is None


def test_the_batch_steps_while_a_catalog_compiles(folder, tiny_tokenizer, monkeypatch):
    worker, running = Worker(folder, 2), Request(tiny_tokenizer, TOOLS)
    coming, extension, may_finish = Request(tiny_tokenizer, OTHER_TOOLS), Extension(), threading.Event()
    extension.model_runner, guides = worker, worker.processor.guides
    worker.admit(running)
    prepare = guides.prepare
    monkeypatch.setattr(guides, "prepare", lambda request: may_finish.wait(60) and prepare(request))
    assert extension.maskdecode_start(None)
    for _ in range(3):
        assert not extension.maskdecode_prepare("ticket", coming.params.extra_args)
        worker.step([running])
    may_finish.set()
    while not extension.maskdecode_prepare("ticket", coming.params.extra_args):
        time.sleep(0.01)
    assert extension.maskdecode_prepare("ticket", coming.params.extra_args)  # as for a slower rank
    compiled = guides.of.cache_info().misses
    worker.admit(coming)
    worker.step([running, coming])
    assert guides.of.cache_info().misses == compiled


def test_a_prefill_that_the_choice_forbids_ends_only_its_own_request(folder, tiny_tokenizer):
    worker, good = Worker(folder, 2), Request(tiny_tokenizer, TOOLS)
    bad = Request(tiny_tokenizer, TOOLS, "get_file", turn='<tool_call>\n{"name": "browser_')
    worker.admit(good, bad)
    assert worker.sample([bad, good])[1] == [{tiny_tokenizer.eos_token_id}, good.legal()]
    worker.remove(bad)
    worker.admit(successor := Request(tiny_tokenizer, TOOLS))
    worker.step([good, successor])


def test_a_crash_in_one_catalog_ends_only_its_own_request(folder, tiny_tokenizer, monkeypatch):
    worker = Worker(folder, 2)
    good, bad = Request(tiny_tokenizer, TOOLS), Request(tiny_tokenizer, OTHER_TOOLS)
    worker.admit(good)
    monkeypatch.setattr(worker.processor.guides, "of", Mock(side_effect=MemoryError))
    worker.admit(bad)
    assert worker.sample([bad, good])[1] == [{tiny_tokenizer.eos_token_id}, good.legal()]


def test_sharded_sampling_is_refused_at_start_up(folder):
    with pytest.raises(md.MaskdecodeError, match="--enable-batch-sharded-sampling"):
        Worker(folder, 2, enable_batch_sharded_sampling=True)


def test_the_arguments_of_other_processors_are_left_alone():
    validate(SamplingParams(extra_args={"target": 1, 2: 3}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"maskdecode_tools": "[{"}, "not JSON"),
        ({"maskdecode_tools": "[" * 100_000}, "not JSON"),
        ({"maskdecode_tools": '"tools.json"'}, "JSON list"),
        ({"maskdecode_tools": ["get_file"]}, "json.dumps"),
        ({"maskdecode_tools": json.dumps(TOOLS * 2)}, "browser_open"),
        ({"maskdecode_names": ["get_flie"]}, "get_file"),
        ({"maskdecode_mode": "auto", "maskdecode_names": []}, "is empty"),
        ({"maskdecode_mode": "requird"}, "required"),
        ({"maskdecode_max_calls": 0}, "max_calls"),
        ({"maskdecode_format": "herms"}, "hermes"),
        ({"maskdecode_format": ["hermes"]}, "one string"),
        ({"maskdecode_strict": "no"}, "0 or 1"),
        ({"maskdecode_values": "{"}, "maskdecode_values is not JSON"),
        ({"maskdecode_values": '{"get_flie": {}}'}, "get_file"),
        ({"maskdecode_name": "get_file"}, "maskdecode_names"),
    ],
)
def test_a_bad_request_is_refused_at_admission(change, message):
    with pytest.raises(VLLMValidationError, match=message):
        validate(SamplingParams(extra_args=arguments(TOOLS, "get_file") | change))


def test_structured_outputs_are_refused_beside_the_mask():
    params = SamplingParams(
        extra_args=arguments(TOOLS), structured_outputs=StructuredOutputsParams(regex="a")
    )
    with pytest.raises(VLLMValidationError, match="structured outputs"):
        validate(params)


def test_the_example_request(folder, tiny_tokenizer):
    body = runpy.run_path(Path(__file__).parents[3] / "examples" / "vllm_request.py")["request_body"]()
    request = Request(tiny_tokenizer, body["tools"], "lights_*", turn="<tool_call>")
    request.params = ChatCompletionRequest.model_validate_json(json.dumps(body)).to_sampling_params(128, {})
    worker = Worker(folder, 1)
    worker.admit(request)
    worker.finish([request])
    assert request.called().startswith("lights_")
